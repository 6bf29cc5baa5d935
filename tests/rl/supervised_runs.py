"""SFT and DPO runs on the tiny model, and the same rows as tokens, written out by hand for transformers."""

import json

import torch

from tests.rl.runs import run_config

# As in `runs.py`, a large eps keeps Adam from blowing up rounding noise.
CONFIG = """
steps = 2
data = { train = "rows.jsonl", validation = "rows.jsonl", shuffle = false }
update = { batch_size = 3 }
actor = { learning_rate = 1e-2, eps = 1e-3, weight_decay = 0.1, grad_clip_norm = 0.5 }
checkpoint = { export = true }
"""
PROMPTS = [[5, 6], [7], [8, 9, 10], [11], [12, 13]]
CHOSEN = [[14], [15, 16, 17], [18, 19], [20, 21, 22, 5], [6]]
REJECTED = [[7, 8], [9], [10, 11, 12], [13], [14, 15]]
USER, ASSISTANT, END = 3, 4, 0


def words(tokens):
    return " ".join(f"t{token}" for token in tokens)


def write_task(folder, algorithm):
    """An SFT row has two turns: the prompt is answered with the chosen reply, and then again with the rejected one."""
    rows = []
    for texts in zip(map(words, PROMPTS), map(words, CHOSEN), map(words, REJECTED), strict=True):
        prompt, chosen, rejected = texts
        turns = [("user", prompt), ("assistant", chosen), ("user", prompt), ("assistant", rejected)]
        chat = {"messages": [{"role": role, "content": content} for role, content in turns]}
        rows.append(chat if algorithm == "sft" else {"prompt": prompt, "chosen": chosen, "rejected": rejected})
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "chats.toml").write_text(f'algorithm = "{algorithm}"' + CONFIG)
    return folder / "chats.toml"


def run(folder, name, algorithm, *overrides):
    return run_config(write_task(folder, algorithm), f"output_dir={folder / name}", *overrides)


def summed_loss(model, prompt, *replies):
    """transformers' own loss over the replies and their end tokens, and how many those are."""
    tokens, labels = [], []
    for reply in replies:
        tokens += [USER, *prompt, END, ASSISTANT, *reply, END]
        labels += [-100] * (len(prompt) + 3) + [*reply, END]
    count = sum(label != -100 for label in labels)
    return model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss * count, count
