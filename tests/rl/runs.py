"""Runs of the trainer on tiny models, whose rewards vary within a group and whose replies vary in length."""

import io
import json

import numpy as np
from rich.console import Console
from safetensors.numpy import load_file

from tests.support.models import tiny_model
from tinsmith.rl.config import load_config
from tinsmith.rl.run import train

VOCAB = 23
"""So few tokens that a random model often ends its reply."""
MAX_TOKENS = 8
REWARD = """
def compute_score(solution_str, ground_truth):
    words = solution_str.split()
    return sum(int(word[1:]) % 2 == int(ground_truth) for word in words) / max(len(words), 1)
"""
EPISODES = """
import random

class Environment:
    def __init__(self, seed):
        self.opening = f"t{5 + seed % 10}"

    def reset(self):
        return self.opening

    def step(self, reply):
        return "t5 t6", random.random(), False

def successor(word: str):
    return f"t{int(word[1:]) + 1}"
"""
ENVIRONMENT = ("environment.file=episodes.py", "environment.max_turns=3", "rollout.max_tokens=40")
TOOLS = (
    "tools.file=episodes.py",
    "tools.functions=successor",
    r"tools.call_pattern=(?P<word>t1\d)$",
    "rollout.max_tokens=30",
    'rollout.stop=["t12", "t13", "t14"]',
    "data.chat_template='{% for m in messages %}t3 {{ m.content }} t0 {% endfor %}t4 '",
)
# With a large eps, Adam does not blow the rounding noise in a near-zero gradient up into a full step.
CONFIG = f"""
algorithm = "grpo"
steps = 2
data = {{ train = "train.jsonl" }}
reward = {{ file = "reward.py" }}
rollout = {{ prompts_per_step = 3, samples_per_prompt = 4, max_tokens = {MAX_TOKENS} }}
actor = {{ lora_rank = 4, learning_rate = 3e-3, eps = 1e-3 }}
logging = {{ rollouts = 100 }}
"""
PPO = ("algorithm=ppo", "critic.lora_rank=4", "critic.learning_rate=3e-3", "critic.eps=1e-3")


def small_model(variant, **overrides):
    return tiny_model(variant, vocab_size=VOCAB, **overrides)


def reward_model():
    """Its tokenizer lacks half the policy's words, and it pads with the token that ends each message."""
    return tiny_model("llama", classifier=True, vocab_size=13, pad_token_id=0)


def write_task(folder):
    """Prompts of several lengths, each rewarded for even tokens."""
    for name, firsts in {"train": range(5, 12), "validation": range(12, 16)}.items():
        rows = [{"prompt": " ".join(f"t{first + i}" for i in range(1 + first % 4)), "answer": 0} for first in firsts]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(REWARD)
    (folder / "episodes.py").write_text(EPISODES)
    (folder / "run.toml").write_text(CONFIG)
    return folder / "run.toml"


def run(folder, name, *overrides):
    """Train into `folder / name`, and give what was printed."""
    return run_config(write_task(folder), f"output_dir={folder / name}", *overrides)


def run_config(file, *overrides):
    console = Console(file=io.StringIO(), markup=False, soft_wrap=True)
    train(load_config(file, overrides), console)
    return console.file.getvalue()


def rows(output_dir, name="metrics"):
    return [json.loads(line) for line in (output_dir / f"{name}.jsonl").read_text().splitlines()]


def exported(output_dir, step, role="actor"):
    return output_dir / "checkpoints" / f"step_{step:06}" / role


def weights(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_run(found, expected, base, tolerance=1e-4):
    """The same replies and metrics in every step, and the same large change to every exported tensor."""
    assert [row["reply"] for row in rows(found, "rollouts")] == [row["reply"] for row in rows(expected, "rollouts")]
    for ours, theirs in zip(rows(found), rows(expected), strict=True):
        assert theirs["step"] == 0 or theirs["reward/std"] > 0.01
        for name in ours | theirs:
            if not name.startswith("time/"):
                np.testing.assert_allclose(ours[name], theirs[name], rtol=tolerance, atol=tolerance, err_msg=name)
    step, start = rows(expected)[-1]["step"], weights(base)
    for role in ("actor", "critic") if "critic/loss" in rows(expected)[-1] else ("actor",):
        ours, theirs = (weights(exported(output_dir, step, role)) for output_dir in (found, expected))
        assert ours.keys() == theirs.keys()
        start["lm_head.weight"] = start.get("lm_head.weight", start["model.embed_tokens.weight"])
        moved = np.linalg.norm([np.linalg.norm(theirs[name] - start.get(name, 0)) for name in theirs])
        apart = np.linalg.norm([np.linalg.norm(theirs[name] - ours[name]) for name in theirs])
        assert moved > 0.1, role
        assert apart < tolerance * moved, role
