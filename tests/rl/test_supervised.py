"""SFT and DPO: their losses by hand, their updates against transformers and PEFT, and whole runs."""

import math
import re

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file

from tests.rl.runs import exported, rows, small_model, weights
from tests.rl.supervised_runs import CHOSEN, PROMPTS, REJECTED, run, summed_loss
from tests.support.reference import ATTENTION, MLP, add_lora, load_model
from tinsmith.errors import UserError
from tinsmith.rl.config.supervised import Dpo, SftConfig
from tinsmith.rl.supervised.batches import ExampleSets
from tinsmith.rl.supervised.dpo import dpo_loss
from tinsmith.rl.supervised.sft import chat_weights

BATCHES = [[0, 1, 2], [3, 4], [0, 1, 2]]


def test_sfts_weights_by_hand():
    counts = np.array([1, 4])
    assert chat_weights(counts, "token-mean") == pytest.approx([1 / 5, 1 / 5])
    assert chat_weights(counts, "sequence-mean") == pytest.approx([1 / 2, 1 / 8])


def test_dpos_loss_by_hand():
    """The margins are log 3 and 0, so the chosen replies win with the probabilities 3/4 and 1/2."""
    reference = np.array([[-4.0, -2.0], [-1.0, -3.0]])
    logprobs = reference + np.array([[math.log(3), -math.log(3)], [0, 0]])
    counts = np.array([[3, 1], [1, 9]])
    plain = dpo_loss(logprobs, reference, counts, Dpo(beta=0.5))
    assert plain.figures == pytest.approx(
        {
            "loss": (math.log(4 / 3) + math.log(2)) / 2,
            "accuracy": 0.75,
            "margin": math.log(3) / 2,
            "chosen_reward": math.log(3) / 4,
            "rejected_reward": -math.log(3) / 4,
        }
    )
    np.testing.assert_allclose(plain.gradient, [[-1 / 16, 1 / 16], [-1 / 8, 1 / 8]])

    mixed = dpo_loss(logprobs, reference, counts, Dpo(beta=0.5, label_smoothing=0.25, sft_coefficient=2))
    smoothed = (0.75 * math.log(4 / 3) + 0.25 * math.log(4) + math.log(2)) / 2
    assert mixed.figures["loss"] == pytest.approx(smoothed + 2 * (5 - math.log(3)) / 4)
    np.testing.assert_allclose(mixed.gradient, [[-0.5, 0], [-1 / 16 - 0.5, 1 / 16]], atol=1e-12)


def test_an_epoch_has_each_row_once_in_a_new_order():
    config = SftConfig(model="a/b", algorithm="sft", output_dir="out", data={"train": "a"}, update={"batch_size": 4})
    batches = [ExampleSets(range(10), []).batch(config, step) for step in range(1, 7)]
    assert [len(batch) for batch in batches] == [4, 4, 2] * 2
    first, second = ([row for batch in part for row in batch] for part in (batches[:3], batches[3:]))
    assert sorted(first) == sorted(second) == list(range(10)) and first != second


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """As PEFT saves one, with both matrices far from zero."""
    folder = tmp_path_factory.mktemp("adapter")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = add_lora(load_model(small_model("llama")), r=4, lora_alpha=6, target_modules=ATTENTION + MLP)
        for name, tensor in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(tensor, std=0.1)
    model.save_pretrained(folder)
    return folder


def with_adapter(folder):
    return peft.PeftModel.from_pretrained(load_model(small_model("llama")), folder, is_trainable=True)


def train_in_torch(model, loss_of):
    """Three steps with the settings of `supervised_runs.CONFIG`. Gives each one's loss and gradient norm."""
    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-2, eps=1e-3, weight_decay=0.1)
    figures = []
    for batch in BATCHES:
        loss = loss_of(batch)
        loss.backward()
        figures.append((loss.item(), torch.nn.utils.clip_grad_norm_(trained, 0.5).item()))
        optimizer.step()
        optimizer.zero_grad()
    return figures


def assert_same_update(found, expected, start):
    assert found.keys() == expected.keys()
    moved = np.linalg.norm([np.linalg.norm(expected[name] - start[name]) for name in found])
    apart = np.linalg.norm([np.linalg.norm(expected[name] - found[name]) for name in found])
    assert moved > 0.1
    assert apart < 1e-4 * moved


def assert_trained_as(output_dir, name, model, adapter, figures):
    logged = [(row[name], row["actor/grad_norm"]) for row in rows(output_dir)[1:]]
    np.testing.assert_allclose(logged, figures, rtol=1e-4)
    expected = {key: tensor.numpy() for key, tensor in peft.get_peft_model_state_dict(model).items()}
    found = load_file(exported(output_dir, 3, "actor-adapter") / "adapter_model.safetensors")
    assert_same_update(found, expected, load_file(adapter / "adapter_model.safetensors"))


def sft_loss(model, batch, aggregation="token-mean"):
    sums = [summed_loss(model, PROMPTS[i], CHOSEN[i], REJECTED[i]) for i in batch]
    if aggregation == "token-mean":
        return sum(loss for loss, _ in sums) / sum(count for _, count in sums)
    return sum(loss / count for loss, count in sums) / len(batch)


@pytest.mark.parametrize("aggregation", ["token-mean", "sequence-mean"])
def test_sft_updates_an_adapter_as_peft_does(tmp_path, on_server, adapter, aggregation):
    run(tmp_path, "out", "sft", *on_server, "steps=3", f"start_from={adapter}", f"update.aggregation={aggregation}")
    model = with_adapter(adapter)
    figures = train_in_torch(model, lambda batch: sft_loss(model, batch, aggregation))
    assert_trained_as(tmp_path / "out", "sft/loss", model, adapter, figures)
    assert rows(tmp_path / "out")[3]["validation/loss"] == pytest.approx(sft_loss(model, range(5)).item(), abs=1e-4)


def margins_of(model, reference, batch, beta):
    def gain(prompt, reply):
        return summed_loss(reference, prompt, reply)[0].detach() - summed_loss(model, prompt, reply)[0]

    return beta * torch.stack([gain(PROMPTS[i], CHOSEN[i]) - gain(PROMPTS[i], REJECTED[i]) for i in batch])


@pytest.mark.parametrize(("smoothing", "sft"), [(0, 0), (0.2, 0.3)])
def test_dpo_updates_an_adapter_as_peft_does_with_that_adapter_as_the_reference(
    tmp_path, on_server, adapter, smoothing, sft
):
    settings = "steps=3", "dpo.beta=0.3", f"dpo.label_smoothing={smoothing}", f"dpo.sft_coefficient={sft}"
    run(tmp_path, "out", "dpo", *on_server, *settings, f"start_from={adapter}")
    model, reference = with_adapter(adapter), with_adapter(adapter)

    def loss_of(batch):
        margins = margins_of(model, reference, batch, 0.3)
        preference = torch.nn.functional.binary_cross_entropy_with_logits(margins, torch.ones(len(batch)) - smoothing)
        chosen = [summed_loss(model, PROMPTS[i], CHOSEN[i]) for i in batch]
        return preference + sft * sum(loss for loss, _ in chosen) / sum(count for _, count in chosen)

    assert_trained_as(tmp_path / "out", "dpo/loss", model, adapter, train_in_torch(model, loss_of))
    first, *_, last = rows(tmp_path / "out")
    margins = margins_of(model, reference, range(5), 0.3)
    assert (first["validation/accuracy"], first["validation/margin"]) == pytest.approx((0.5, 0), abs=1e-5)
    assert last["validation/margin"] == pytest.approx(margins.mean().item(), rel=1e-4)
    assert last["validation/accuracy"] == pytest.approx((margins > 0).float().mean().item())


def test_dpo_updates_all_the_weights_as_transformers_does_with_the_base_as_the_reference(tmp_path, on_server):
    run(tmp_path, "out", "dpo", *on_server, "steps=3", "actor.lora_rank=0")
    model, reference = load_model(small_model("llama")), load_model(small_model("llama"))
    train_in_torch(
        model, lambda batch: -torch.nn.functional.logsigmoid(margins_of(model, reference, batch, 0.1)).mean()
    )
    expected = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    assert_same_update(weights(exported(tmp_path / "out", 3)), expected, weights(small_model("llama")))


def test_rows_are_held_out_and_epochs_give_the_length(tmp_path, on_server):
    settings = "data.validation=", "data.held_out=1", "data.max_tokens=18", "epochs=1.5", "update.batch_size=2"
    printed = run(tmp_path, "out", "sft", *on_server, *settings)
    assert "3 training and 1 held-out rows; 1 left out for having over 18 tokens." in printed
    assert re.search(r"the loss falls on 't\d", printed)
    logged = rows(tmp_path / "out")
    assert [row["step"] for row in logged] == [0, 1, 2, 3]
    assert ["validation/loss" in row for row in logged] == [True, False, False, True]
    assert "already reached step 3; raise epochs" in run(tmp_path, "out", "sft", *on_server, *settings)
    with pytest.raises(UserError, match="holds a run whose set of training rows is 3 with"):
        run(tmp_path, "out", "sft", *on_server, *settings, "data.system_prompt=t5", "data.max_tokens=30")
