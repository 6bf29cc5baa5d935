"""What `--base-model`, the other flags and the `--config` file come to."""

import pytest

from tinsmith.cli.serve.base_models import choose_base_models
from tinsmith.errors import UserError
from tinsmith.protocol.settings import BackendConfig

FLAGS = {"backend": "fsdp", "backend_config": BackendConfig(max_lora_rank=8), "dtype": "float32"}
FILE = """
[[base_model]]
source = "org/student"
memory_share = 3

[[base_model]]
name = "teacher"
source = "org/large"
revision = "v2"
backend = "megatron"
devices = [2, 3]
backend_config = {tensor_parallel_size = 2}
"""


def from_file(tmp_path, content, *arguments, encoding="utf-8", **flags):
    (file := tmp_path / "bases.toml").write_bytes(content.encode(encoding))
    return choose_base_models(arguments, file, FLAGS | flags)


def test_a_name_is_split_off_unless_the_whole_is_a_folder(tmp_path):
    (folder := tmp_path / "lr=1e-4").mkdir()
    arguments = ["org/a", f"b={folder}", str(folder), "org/a", "org/c=org/c"]
    found = [(base.name, base.worker.base_model) for base in choose_base_models(arguments, None, FLAGS)]
    assert found == [(None, "org/a"), ("b", str(folder)), (None, str(folder)), (None, "org/c")]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_tables_keys_replace_the_flags(tmp_path, encoding, newline):
    content = FILE.replace("\n", newline)
    first, student, teacher = from_file(tmp_path, content, "org/a", encoding=encoding, revision="v1")
    assert (first.revision, student.revision) == ("v1", None)
    assert first.worker.config == student.worker.config == BackendConfig(max_lora_rank=8)
    assert (student.name, student.memory_share, student.worker.devices) == (None, 3, ())
    assert (teacher.name, teacher.revision, teacher.worker.base_model) == ("teacher", "v2", "org/large")
    assert (teacher.worker.backend, teacher.worker.dtype, teacher.worker.devices) == ("megatron", "float32", (2, 3))
    assert teacher.worker.config == BackendConfig(tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("old", "new", "sentence"),
    [
        ("devices =", "devises =", "base model 2: there is no key devises; the nearest is devices"),
        ("[2, 3]", "[true]", "devices.0 should be a valid integer"),
        ("[2, 3]", "[]", "devices should have at least 1 item"),
        ("memory_share = 3", "memory_share = 0", "memory_share should be greater than 0"),
        ("tensor_parallel_size", "tensor_paralel_size", "the nearest is backend_config.tensor_parallel_size"),
        ('source = "org/student"', "", "base model 1: the key source is required"),
        ('"teacher"', '"a;b"', "cannot name a base model"),
        ('"teacher"', "teacher", "not valid TOML"),
        (FILE, "port = 1" + FILE, "has port outside"),
        (FILE, '[base_model]\nsource = "a"', "in double brackets"),
        (FILE, "", "in double brackets"),
    ],
)
def test_a_fault_in_the_file_is_named(tmp_path, old, new, sentence):
    with pytest.raises(UserError, match=sentence):
        from_file(tmp_path, FILE.replace(old, new))


@pytest.mark.parametrize(
    ("arguments", "flags", "sentence"),
    [
        ([], {}, "Name a model"),
        (["a="], {}, "NAME=SOURCE"),
        (["a", "b"], {"revision": "v2"}, "--revision goes with exactly one"),
        (["a", "b"], {"external_inference_url": ["http://127.0.0.1:9"]}, "--external-inference-url goes with"),
        (["a", "b"], {"backend_config": BackendConfig(coordinator_address="127.0.0.1:9")}, "cannot both use"),
    ],
)
def test_flags_that_cannot_hold_are_refused(arguments, flags, sentence):
    with pytest.raises(UserError, match=sentence):
        choose_base_models(arguments, None, FLAGS | flags)
