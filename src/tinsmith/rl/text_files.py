"""Decoding the text files that people write, whichever editor or spreadsheet saved them."""

import codecs
from pathlib import Path

from tinsmith.errors import UserError

MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path) -> str:
    """A file's text, without a byte-order mark and with every line ending as "\\n"."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    encoding = next((name for mark, name in MARKS.items() if content.startswith(mark)), "utf-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:  # Nothing in the file says which legacy code page it is in.
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line} is not {encoding.upper()} text; save the file as UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{path} holds NUL characters; save it as plain UTF-8 text.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
