"""Decoding the text files that people write, whichever editor or spreadsheet saved them."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from tinsmith.errors import UserError


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8, UTF-16 or UTF-32 file, without a byte-order mark and with every line ending as "\\n"."""
    count = 0
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            for line in io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4])):
                if "\0" in line:
                    raise UserError(f"{path} holds NUL characters; save it as plain UTF-8 text.")
                count += 1
                yield line.removeprefix("\ufeff")  # Files that were joined each bring a mark of their own.
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise UserError(f"{path} is not a whole gzip file: {error}.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        # Nothing in a file says which legacy code page it is in, so none is tried.
        number = count + error.object.count(b"\n", 0, error.start) + 1
        encoding = error.encoding.upper()
        raise UserError(f"{path}, line {number} is not {encoding} text; save the file as UTF-8.") from None
