"""The mechanism behind the table of aliases, on a small package of its own."""

import dataclasses
import importlib
import pickle
import sys

import pytest

from tinsmith.aliases import Aliases

FILES = {
    "__init__.py": "",
    "stock/__init__.py": "STAYED = 1",
    "stock/shelves.py": "LIMIT = 2",
    "tools.py": """
import dataclasses
import typing

SIZE = 3

@dataclasses.dataclass(frozen=True)
class Hammer:
    weight: int
    length: int = 0

    def strike(self):
        return self.weight

class Nail(typing.NamedTuple):
    length: int

class Bench:
    def __init__(self):
        self.height = 1
""",
}
TABLE = """
# A comment.
kit -> tools
kit: Mallet -> tools: Hammer
stock: LIMIT -> stock.shelves
split: SIZE Bench -> tools
split: MOST -> stock.shelves: LIMIT
tools: Hammer.mass -> Hammer.weight
tools: Hammer.reach -> Hammer.length
tools: Hammer.hit -> Hammer.strike
tools: Nail.reach -> Nail.length
tools: Bench.top -> Bench.height
"""


@pytest.fixture(autouse=True)
def shop(tmp_path, monkeypatch):
    for name, source in FILES.items():
        path = tmp_path / "shop" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    Aliases("shop", TABLE).install()
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


def test_a_moved_module_is_its_successor():
    import shop.kit
    from shop.kit import Mallet

    assert shop.kit is shop.tools is importlib.import_module("shop.kit")
    assert shop.tools.__name__ == shop.tools.__spec__.name == "shop.tools"
    assert Mallet is shop.tools.Hammer


def test_a_moved_module_is_an_attribute_of_its_package():
    import shop

    assert shop.kit.SIZE == 3


def test_a_name_that_left_a_module_is_imported_only_when_used():
    import shop.stock

    assert shop.stock.STAYED == 1 and "shop.stock.shelves" not in sys.modules
    assert shop.stock.LIMIT == 2
    starred = {}
    exec("from shop.stock import *", starred)
    assert (starred["STAYED"], starred["LIMIT"]) == (1, 2)


def test_a_module_whose_names_went_to_several_places():
    from shop.split import MOST, SIZE

    assert (MOST, SIZE) == (2, 3)
    assert pickle.loads(b"cshop.split\nBench\n.") is sys.modules["shop.tools"].Bench


def test_what_never_existed_fails_as_usual():
    with pytest.raises(ImportError, match="cannot import name 'OTHER'"):
        from shop.split import OTHER  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        import shop.other  # noqa: F401


def test_a_renamed_member_is_read_written_and_given_to_the_constructor():
    from shop.tools import Bench, Hammer, Nail

    hammer = Hammer(mass=4, reach=5)
    assert hammer == Hammer(4, length=5)
    assert (hammer.mass, hammer.hit()) == (4, 4)
    assert Hammer.hit is Hammer.strike
    assert dataclasses.replace(hammer, mass=6) == Hammer(6, 5)
    assert Nail(reach=8).reach == Nail(8).length == 8
    bench = Bench()
    bench.top = 7
    assert bench.height == 7
