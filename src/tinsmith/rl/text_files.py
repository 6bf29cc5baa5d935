"""Decoding the text files that people write, whichever editor or spreadsheet saved them."""

import io
import json
import re
from pathlib import Path

from tinsmith.errors import UserError


def read_text(path: Path) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, without a byte-order mark and with every line ending as "\\n"."""
    try:
        content = path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        # Nothing in a file says which legacy code page it is in, so none is tried.
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line} is not {error.encoding.upper()} text; save the file as UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{path} holds NUL characters; save it as plain UTF-8 text.")
    # Files that were joined each bring a mark of their own.
    return re.sub("^\ufeff", "", text, flags=re.MULTILINE)
