"""Other versions of the packages that the tests' own environment has."""

import subprocess
import sys
import tempfile
from pathlib import Path


def installed(package, version):
    """The package alone, in a folder for PYTHONPATH that later runs reuse. Its dependencies are the current one's."""
    folder = Path(
        tempfile.gettempdir(), "tinsmith-test-packages", f"{sys.implementation.cache_tag}-{package}-{version}"
    )
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        draft = tempfile.mkdtemp(dir=folder.parent)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", draft]
        subprocess.run([*pip, f"{package}=={version}"], check=True)
        Path(draft).rename(folder)
    return folder
