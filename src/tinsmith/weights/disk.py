"""Making what was written outlast a power failure."""

import os
from pathlib import Path


def sync(*paths: Path) -> None:
    """Files or folders. A new or renamed file is safe only once its folder is."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
