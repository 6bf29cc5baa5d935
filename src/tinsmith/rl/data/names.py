"""What a name in `data.train` or `data.validation` stands for: a file, a folder, a glob or a hub data set."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path

from tinsmith.errors import UserError
from tinsmith.rl.tables import SUFFIXES, format_of

_HUB_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(/(?P<subset>[\w.-]+))?(@(?P<revision>[\w./-]+))?(:(?P<split>.+))?"
)
_SPLITS = {"train": "train", "test": "test", "val": "validation", "valid": "validation", "validation": "validation"}
_SPLITS |= {"dev": "validation", "eval": "validation"}
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
"""What the `datasets` library writes beside the data."""


@dataclass(frozen=True)
class HubSet:
    """A data set on the Hugging Face hub, written `org/name[/subset][@revision][:split]`."""

    name: str
    repo: str
    subset: str | None
    revision: str | None
    split: str | None


def hub_set(name: str) -> HubSet | None:
    """`None` for what exists here, and for what has the ending of a data file."""
    parts = _HUB_NAME.fullmatch(name)
    if parts is None or Path(name).exists() or format_of(Path(name)) in SUFFIXES:
        return None
    return HubSet(name, **parts.groupdict())


def files_of(name: str) -> list[Path]:
    """The files of a folder or a glob, in the order of their names. Any other name is one file."""
    path = Path(name)
    if path.is_dir():
        return _folder_files(path)
    if path.exists() or not glob.has_magic(name):
        return [path]
    matches = sorted(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207 (pathlib takes no absolute pattern)
    files = [match for match in matches if match.is_file()]
    if not files:
        raise UserError(f"No file matches {name}.")
    return files


def _folder_files(folder: Path) -> list[Path]:
    """A folder with several splits is refused, since training on its test rows would go unnoticed."""
    files = []
    splits: dict[str, Path] = {}
    for path in sorted(folder.rglob("*")):
        inner = path.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in inner.parts)
        if is_hidden or path.name in _NOT_DATA or format_of(path) not in SUFFIXES or not path.is_file():
            continue
        files.append(path)
        for word in re.findall("[a-z]+", str(inner).lower()):
            if word in _SPLITS:
                splits.setdefault(_SPLITS[word], inner)
                break
    if not files:
        raise UserError(f"{folder} holds no .parquet, .jsonl or .csv file.")
    if len(splits) > 1:
        examples = " and ".join(map(str, splits.values()))
        raise UserError(f"{folder} holds several splits, such as {examples}; choose the files with a glob.")
    return files
