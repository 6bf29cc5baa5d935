"""Where rows come from, and what becomes of a data set that is too large to check whole."""

import gzip
import json
import os
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.hub import NAME
from tinsmith.errors import UserError
from tinsmith.rl import tables
from tinsmith.rl.config import load_config
from tinsmith.rl.config.shared import DataFiles
from tinsmith.rl.data.examples import Encoding, Examples, NothingToLearnError
from tinsmith.rl.data.rows import Rows


def write(path, numbers):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({"n": list(numbers)}), path, row_group_size=200)
        return str(path)
    lines = ["n", *map(str, numbers)] if ".csv" in path.suffixes else [json.dumps({"n": n}) for n in numbers]
    content = "\n".join(lines).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return str(path)


def numbers_of(*names):
    return [int(row.cells["n"]) for row in Rows([str(name) for name in names], ["n"])]


@pytest.mark.parametrize(("name", "last"), [("a.parquet", "row 300"), ("a.jsonl.gz", "line 300"), ("a.csv.gz", "301")])
def test_any_row_of_a_file_is_fetched_with_its_place(tmp_path, name, last):
    rows = Rows([write(tmp_path / "first.csv", [-1]), write(tmp_path / name, range(300))], ["n"])
    assert [int(rows[index].cells["n"]) for index in (300, 0, 129, 128, 1)] == [299, -1, 128, 127, 0]
    assert (len(rows), rows[300].source, rows[300].where.endswith(last)) == (301, "a", True)


def test_a_gzip_file_that_was_cut_short_is_refused(tmp_path):
    path = tmp_path / "a.jsonl.gz"
    write(path, range(300))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="is not a whole gzip file"):
        numbers_of(path)


@given(st.integers(1, 5), st.sampled_from([None, 1]))
def test_json_is_read_the_same_wherever_a_block_ends(tmp_path_factory, lines_per_block, indent):
    objects = [{"n": [n, {"text": "a\nb"}]} for n in range(4)]
    texts = [json.dumps(one, indent=indent) for one in objects]
    path = tmp_path_factory.getbasetemp() / "blocks.json"
    path.write_text("[\n" + ",\n".join(texts) + "\n]")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "_LINES_PER_BLOCK", lines_per_block)
        rows = list(tables.read_rows(path, "n"))
    assert [row.cells for row in rows] == objects
    assert rows[3].where.endswith(f"line {2 + 3 * len(texts[0].splitlines())}")


def test_a_byte_that_is_not_utf_8_is_named_by_line_far_into_a_file(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"n\n" + b"1\n" * 20_000 + b"\xe9\n")
    with pytest.raises(UserError, match="line 20002 is not UTF-8"):
        numbers_of(tmp_path / "a.csv")


def test_a_folder_is_its_data_files_in_the_order_of_their_names(tmp_path):
    for number, name in enumerate(["a.csv", "b/train-0.parquet", "c.jsonl.gz", ".cache/a.csv", "dataset_info.json"]):
        write(tmp_path / name, [number])
    (tmp_path / "README.md").write_text("Not data.")
    assert numbers_of(tmp_path) == [0, 1, 2]
    write(tmp_path / "b/test-0.parquet", [9])
    with pytest.raises(UserError, match=r"holds several splits, such as b/test-0.parquet and b/train-0.parquet"):
        numbers_of(tmp_path)


def test_a_glob_is_looked_for_beside_the_config(tmp_path):
    folder = tmp_path / "run [1]"
    for number, name in enumerate(["x/train-0.csv", "x/y/train-1.csv", "x/test-0.csv"]):
        write(folder / name, [number])
    (folder / "run.toml").write_text('algorithm = "sft"\nmodel = "a/b"\noutput_dir = "out"')
    assert numbers_of(*load_config(folder / "run.toml", ["data.train=x/**/train-*.csv"]).data.train) == [0, 1]
    with pytest.raises(UserError, match=r"No file matches x/\*.tsv"):
        numbers_of(*load_config(folder / "run.toml", ["data.train=x/*.tsv"]).data.train)


CARD = """---
configs:
- config_name: main
  default: true
  data_files:
  - {split: train, path: train.parquet}
  - {split: test, path: test.parquet}
- config_name: other
  data_files:
  - {split: train, path: other.parquet}
---
"""
READ_FROM_HUB = """
import sys, datasets
from tinsmith.errors import UserError
from tinsmith.rl.data.rows import Rows
datasets.config.USE_PARQUET_EXPORT = False  # It would ask another host than the stand-in.
for name in sys.argv[1:]:
    try:
        print([row.cells["n"] for row in Rows([name], [])])
    except UserError as error:
        print(str(error).splitlines()[0])
"""


@pytest.mark.slow
def test_a_hub_data_set_by_subset_revision_and_split(tmp_path, hub):
    """In a process of its own, since `datasets` reads the hub's address when it is imported."""
    folder = tmp_path / "set"
    for name, numbers in {"train": [7], "test": [3], "other": [4]}.items():
        write(folder / f"{name}.parquet", numbers)
    (folder / "README.md").write_text(CARD)
    hub.push(folder, "old")
    write(folder / "train.parquet", [1, 2])
    hub.push(folder)
    names = [NAME, f"{NAME}:test", f"{NAME}/other", f"{NAME}@old", f"{NAME}:train[1:]", f"{NAME}:none", "no/such"]
    env = os.environ | {"HF_DATASETS_CACHE": str(tmp_path / "cache"), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    ran = subprocess.run([sys.executable, "-c", READ_FROM_HUB, *names], env=env, capture_output=True, text=True)
    *found, no_split, no_set = ran.stdout.splitlines()
    assert found == ["[1, 2]", "[3]", "[4]", "[7]", "[2]"], ran.stderr
    assert 'Unknown split "none"' in no_split
    assert no_set.startswith("no/such is no file or folder, and could not be read from the hub")


def examples(tmp_path, numbers, encoded, **settings):
    """A row's number is its length. With 0 it has nothing to learn, and below that it is malformed."""

    def encode(row):
        encoded.append(row.cells["n"])
        if row.cells["n"] == 0:
            raise NothingToLearnError(f"{row.where} is empty.")
        if row.cells["n"] < 0:
            raise UserError(f"{row.where} is malformed.")
        return [0] * row.cells["n"]

    data = DataFiles(train=[write(tmp_path / "a.parquet", numbers)], **settings)
    return Examples(Rows(data.train, []), Encoding(encode, lambda tokens: [tokens], 5, "the limit", "row"), data)


def test_unusable_rows_are_left_out_and_counted(tmp_path):
    found = examples(tmp_path, [1, 9, 0, 5, 2], [])
    assert ([len(one) for one in found], found.overlong, len(found.longest)) == ([1, 5, 2], 1, 5)
    assert found.notes[0].startswith("1 left out for having nothing to train on") and "row 3" in found.notes[0]


def test_of_a_large_set_only_a_sample_is_encoded_at_the_start(tmp_path):
    numbers = [1, 2, 9, 0] * 2000
    numbers[5] = -1
    encoded = []
    found = examples(tmp_path, numbers, encoded, check_rows=100)
    assert (len(found), len(encoded)) == (8000, 1000)
    assert "Of 8000 rows, only 1000 were checked" in found.notes[-1]
    drawn = [len(found[index]) for index in range(8, 408)]
    assert drawn[0::4] == [1] * 100 and drawn[1::4] == [2] * 100
    assert set(drawn[2::4]) == set(drawn[3::4]) == {1, 2}
    assert drawn == [len(found[index]) for index in range(8, 408)]
    with pytest.raises(UserError, match="row 6 is malformed"):
        found[5]
