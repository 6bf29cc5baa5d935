import re
from pathlib import Path

import pytest

from tinsmith.errors import UserError
from tinsmith.rl.config import SCHEMAS, load_config
from tinsmith.rl.key_hints import COUNTERPARTS, all_keys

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
        ("steps=3 epochs=1", "epochs has no effect beside steps"),
        ("algorithm=", "the key algorithm is required, and is one of sft, dpo, "),
        ("algorithm=kto", "but is 'kto'"),
        ("algorithm=sft rollout.top_k=1", "rollout has no effect when algorithm is sft"),
        ("algorithm=dpo data.train_on=last", "data.train_on has no effect when algorithm is dpo"),
        ("algorithm=sft logging.rollouts=1", "logging.rollouts has no effect when algorithm is sft"),
        ("algorithm=sft data.held_out=0 validation.every=1", "validation has no effect without data.validation"),
        ("algorithm=sft data.held_out=1 data.validation=a.csv", "data.held_out has no effect beside validation"),
        ("data.validation=org/name", "a hub data set needs its split, as in org/name:test"),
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


@pytest.mark.parametrize(
    ("overrides", "hint"),
    [
        ("actor_rollout_ref.rollout.n=8", "actor_rollout_ref.rollout.n is rollout.samples_per_prompt"),
        ("actor_rollout_ref.actor.optim.lr=1e-6", "is actor.learning_rate"),
        ("actor_rollout_ref.model.path=a", "is model"),
        ("algorithm=ppo critic.optim.lr=1e-5", "is critic.learning_rate"),
        ("algorithm=ppo critic.optim.weight_decay=0", "is critic.weight_decay"),
        ("algorithm=ppo critic.model.path=a", None),
        ("trainer.total_epochs=2", "is epochs"),
        ("num_train_epochs=2", "is epochs"),
        ("actor.ppo_epochs=2", "is update.epochs"),
        ("actor.ppo_mini_batch_size=2", "is update.mini_batches, which is a number of mini-batches and not their size"),
        ("data.train_batch_size=2", "is rollout.prompts_per_step"),
        ("algorithm=sft data.train_batch_size=2", "is update.batch_size"),
        ("+data.val_files=a", "is data.validation"),
        ("algorithm.adv_estimator=grpo", "is algorithm"),
        ("algorithm.kl_ctrl.kl_coef=0.1", "is kl.coefficient"),
        ("custom_reward_function.path=a.py", "is reward.file"),
        ("algorithm=dpo beta=0.1", "is dpo.beta"),
        ("beta=0.1", "is kl.coefficient"),
        ("algorithm=dpo actor.beta=0.1", "the nearest is dpo.beta"),
        ("epoch=2", "the nearest is epochs"),
        ("rolout.max_tokens=2", "the nearest is rollout"),
        ("actor.beta=0.1", None),
        ("actor.epochs=2", None),
        ("train.epochs=2", None),
        ("trainer.n_gpus_per_node=2", None),
        ("data.num_workers=2", None),
    ],
)
def test_a_hint_is_right_or_absent(file, overrides, hint):
    with pytest.raises(UserError) as caught:
        load_config(file, overrides.split())
    message = str(caught.value)
    assert message.endswith(f"{hint}.") if hint else ";" not in message


def test_every_counterpart_is_a_key():
    keys = {key for schema in SCHEMAS.values() for key in all_keys(schema)}
    assert {key for ours in COUNTERPARTS.values() for key in ours} - keys == set()


def test_a_length_on_the_command_line_replaces_that_of_the_file(file):
    config = load_config(file, ["epochs=2"])
    assert (config.steps, config.epochs, config.update.epochs) == (0, 2, 1)


def test_a_config_needs_no_file():
    overrides = "algorithm=SFT model=org/name data.train=a.csv output_dir=out data.chat_template_kwargs.think=False"
    config = load_config(None, overrides.split())
    assert (config.algorithm, config.epochs, config.data.chat_template_kwargs) == ("sft", 1, {"think": False})


def test_bad_toml_is_named_by_line(file):
    file.write_text(SMALLEST + "shuffle = no\n")
    with pytest.raises(UserError, match="line 7"):
        load_config(file)


@pytest.mark.parametrize(
    "name", ["grpo_arithmetic", "ppo_arithmetic", "grpo_gsm8k", "ppo_gsm8k", "sft_bookings", "dpo_brevity"]
)
def test_the_examples_are_valid(name):
    assert load_config(ROOT / "examples" / f"{name}.toml").algorithm == name.partition("_")[0]


def test_the_manual_has_every_key():
    pages = [ROOT / "docs" / f"{name}.md" for name in ("trainer", "sft", "data", "rl", "rewards", "tools")]
    manual = "".join(page.read_text() for page in pages)
    keys = {key.rpartition(".")[2] for schema in SCHEMAS.values() for key in all_keys(schema) if "_config." not in key}
    assert [key for key in keys if not re.search(rf"`(\w+\.)?{key}`|\[{key}\]", manual)] == []
