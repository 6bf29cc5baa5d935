import pytest

from tinsmith.errors import UserError
from tinsmith.rl.text_files import read_text

MARK = "\ufeff"
UNICODE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
TEXT = "a,é\n\n数\u2028\x85\U0001f527\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "file").write_bytes(content)
        return read_text(tmp_path / "file")

    return read


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("mark", "encoding"), [("", "utf-8"), *((MARK, encoding) for encoding in UNICODE)])
def test_every_unicode_encoding_and_line_ending_gives_the_same_text(read, mark, encoding, ending):
    content = (mark + TEXT.replace("\n", ending)).encode(encoding)
    assert read(content) == TEXT
    assert read(content + content) == TEXT + TEXT


@pytest.mark.parametrize("text", ["", "a", "ab", "é", "数据"])
def test_the_shortest_files_are_utf_8(read, text):
    assert read(text.encode()) == read((MARK + text).encode()) == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\nb\né".encode("cp1252"), "line 3 is not UTF-8 text"),
        ("a\n数据\n".encode("gbk"), "line 2 is not UTF-8 text"),
        (MARK.encode() + b"a\n\n\xe9\n", "line 3 is not UTF-8 text"),
        (b"a\n" * 10_000 + b"\xe9\n", "line 10001 is not UTF-8 text"),
        ("a\nb".encode("utf-16")[:-1], "line 2 is not UTF-16"),
        (b"prompt\0", "holds NUL characters"),
    ],
    ids=["cp1252", "gbk", "after a mark", "far down", "cut short", "nul"],
)
def test_anything_else_is_refused_with_its_line(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)
