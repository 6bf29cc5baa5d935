"""With this folder on PYTHONPATH, a worker process also finds the backends beside it."""

from pathlib import Path

import tinsmith.backends

tinsmith.backends.__path__.append(str(Path(__file__).with_name("backends")))
