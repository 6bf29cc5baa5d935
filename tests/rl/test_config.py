import re
from pathlib import Path

import pytest

from tinsmith.errors import UserError
from tinsmith.rl.config import SCHEMAS, load_config
from tinsmith.rl.config.shared import Section

ROOT = Path(__file__).parents[2]
SMALLEST = 'model = "org/name"\nalgorithm = "grpo"\nsteps = 3\noutput_dir = "out"\n[data]\ntrain = "sums.csv"\n'


@pytest.fixture
def file(tmp_path):
    (tmp_path / "run.toml").write_text(SMALLEST)
    return tmp_path / "run.toml"


def test_overrides_take_the_type_of_their_key(file):
    config = load_config(
        file,
        [
            "seed=7",
            "output_dir=1.10",
            "actor.learning_rate=3e-4",
            "rollout.ahead=True",
            'data.train=["a.csv", "b.csv"]',
            "data.prompt_suffix= a=b",
            'server.backend_config={"offload": true}',
            "server.backend_config.tensor_parallel_size=2",
        ],
    )
    assert (config.seed, config.output_dir, config.actor.learning_rate) == (7, Path("1.10"), 3e-4)
    assert (config.rollout.ahead, config.data.train, config.data.prompt_suffix) == (True, ["a.csv", "b.csv"], " a=b")
    assert config.server.backend_config.model_dump(exclude_unset=True) == {"offload": True, "tensor_parallel_size": 2}


def test_a_list_of_files_needs_no_quotes(file):
    assert load_config(file, ["data.train=[a.parquet, b.parquet]"]).data.train == ["a.parquet", "b.parquet"]


@pytest.mark.parametrize(
    ("line", "name"), [("shuffle =\u00a0true", "no-break space"), ("overlong = “a”", "quotation mark")]
)
def test_a_pasted_lookalike_is_named(file, line, name):
    file.write_text(SMALLEST + line, encoding="utf-8")
    with pytest.raises(UserError, match=f"line 7.*retype the .*{name}"):
        load_config(file)


def test_an_empty_override_removes_the_key(file):
    assert load_config(file, ["reward.rule=gsm8k", "reward.rule=", "reward.file=mine.py"]).reward.file == "mine.py"


def test_files_are_found_in_the_current_folder_then_beside_the_config(file, tmp_path, monkeypatch):
    (tmp_path / "sums.csv").touch()
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert load_config(file).data.train == [str(tmp_path / "sums.csv")]
    Path("sums.csv").touch()
    assert load_config(file).data.train == [str(tmp_path / "elsewhere" / "sums.csv")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(file, encoding):
    clean = load_config(file)
    file.write_text(SMALLEST, encoding=encoding, newline="\r\n")
    assert load_config(file) == clean


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("actor.learning_rat=1", "there is no key actor.learning_rat; the nearest is actor.learning_rate"),
        ("max_tokens=1", "the nearest is rollout.max_tokens"),
        ("steps= step=3", "there is no key step; the nearest is steps"),
        ("steps=", "the key steps is required"),
        ("seed=", "no seed to remove"),
        ("steps=0", "steps should be greater than 0, but is '0'"),
        ("actor.learning_rate=nan", "actor.learning_rate should be a finite number"),
        ("actor=1", "actor should be a section"),
        ("steps.more=1", "steps is not a section"),
        ("seed", "must have the form key=value"),
        ("critic.lora_rank=4", "critic has no effect when algorithm is grpo"),
        ("server.url=http://127.0.0.1:9 server.backend=jax", "server.backend has no effect"),
        ("server.backend_config.ofload=true", "the nearest is server.backend_config.offload"),
        ("reward.rule=gsm8k reward.file=a.py", "reward.rule has no effect beside file"),
        ("kl.estimator=k1", "kl.estimator has no effect without a coefficient"),
        ("kl.coefficient=1 kl.target=1 kl.horizon=10", "kl.horizon must be at least the 512 replies"),
        ("actor.dual_clip=0.5", "actor.dual_clip must be above 1"),
        ("validation.every=2", "validation has no effect without data.validation"),
        ("rollout.samples_per_prompt=1", "must be at least 2"),
        ("update.mini_batches=513", "must not exceed the 512 replies"),
    ],
)
def test_a_bad_key_is_named(file, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(file, overrides.split())


def test_bad_toml_is_named_by_line(file):
    file.write_text(SMALLEST + "shuffle = no\n")
    with pytest.raises(UserError, match="line 7"):
        load_config(file)


@pytest.mark.parametrize("name", ["grpo_arithmetic", "ppo_arithmetic", "grpo_gsm8k", "ppo_gsm8k"])
def test_the_examples_are_valid(name):
    assert load_config(ROOT / "examples" / f"{name}.toml").algorithm == name.partition("_")[0]


def keys_of(section):
    for key, field in section.model_fields.items():
        yield key
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from keys_of(field.annotation)


def test_the_manual_has_every_key():
    pages = [ROOT / "docs" / f"{name}.md" for name in ("trainer", "rl", "rewards", "tools")]
    manual = "".join(page.read_text() for page in pages)
    keys = {key for schema in SCHEMAS.values() for key in keys_of(schema)}
    assert [key for key in keys if not re.search(rf"`(\w+\.)?{key}`|\[{key}\]", manual)] == []
