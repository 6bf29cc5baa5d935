"""A step's numbers, worked out again with transformers and autograd from the models that the step before exported."""

from contextlib import ExitStack

import pytest
import torch
import transformers

from tests.rl.runs import ENVIRONMENT, MAX_TOKENS, PPO, exported, reward_model, rows, run, small_model
from tinsmith.launch import LocalServer
from tinsmith.rl import batches

pytestmark = pytest.mark.slow

EXPORTING = ("checkpoint.every=1", "checkpoint.export=true", "kl.coefficient=0.3")


def load(kind, folder):
    return kind.from_pretrained(folder, dtype=torch.float32)


def episodes(output_dir, base):
    """Each reply of step 2 as (tokens, reply length, reward)."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    for row in rows(output_dir, "rollouts"):
        if row["step"] == 2:
            prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
            reply = [*(int(word[1:]) for word in row["reply"].split()), 0][:MAX_TOKENS]
            yield torch.tensor([prompt + reply]), len(reply), row["reward"]


def distributions(model, tokens, length, temperature=1):
    return (model(tokens[:, :-1]).logits[0, -length:] / temperature).log_softmax(-1)


def logprobs(model, tokens, length, temperature=1):
    return distributions(model, tokens, length, temperature).gather(1, tokens[0, -length:, None])[:, 0]


def gradient_norm(loss, model):
    return torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters()))).item()


def assert_logged(output_dir, expected):
    logged = rows(output_dir)[2]
    assert {name: logged[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("temperature", [1, 0.7])
def test_grpo_with_kl_in_the_loss(tmp_path, small_server, on_server, temperature):
    settings = "actor.lora_rank=0", "update.aggregation=sequence-mean", f"rollout.temperature={temperature}"
    run(tmp_path, "out", *on_server, *EXPORTING, *settings)
    actor = load(transformers.AutoModelForCausalLM, exported(tmp_path / "out", 1))
    reference = load(transformers.AutoModelForCausalLM, small_server.base_model)
    batch = list(episodes(tmp_path / "out", small_server.base_model))
    assert len({length for _, length, _ in batch}) > 1

    groups = torch.tensor([reward for *_, reward in batch]).view(3, 4)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)).flatten()
    losses, kls = [], []
    for (tokens, length, _), advantage in zip(batch, advantages, strict=True):
        now = logprobs(actor, tokens, length, temperature)
        gap = logprobs(reference, tokens, length, temperature).detach() - now
        kls.append((gap.exp() - gap - 1).mean())
        losses.append(-advantage * (now - now.detach()).exp().mean() + 0.3 * kls[-1])
    loss, kl = torch.stack(losses).mean(), torch.stack(kls).mean().item()
    assert kl > 0.01
    assert_logged(
        tmp_path / "out", {"kl/reference": kl, "actor/loss": loss.item(), "actor/grad_norm": gradient_norm(loss, actor)}
    )


def test_grpo_leaves_out_replies_without_advantage_and_loses_nothing(tmp_path, small_server, on_server):
    (tmp_path / "sparse.py").write_text("def compute_score(solution_str): return 't7' in solution_str")
    settings = "actor.lora_rank=0", f"reward.file={tmp_path / 'sparse.py'}", "rollout.prompts_per_step=12"
    run(tmp_path, "out", *on_server, *EXPORTING, *settings, "kl.coefficient=0", "grpo.divide_by_std=false")
    actor = load(transformers.AutoModelForCausalLM, exported(tmp_path / "out", 1))
    batch = list(episodes(tmp_path / "out", small_server.base_model))
    groups = torch.tensor([reward for *_, reward in batch]).view(12, 4)
    advantages = (groups - groups.mean(1, keepdim=True)).flatten()
    assert 0 < advantages.count_nonzero() < len(batch)
    terms = [-a * logprobs(actor, tokens, length) for (tokens, length, _), a in zip(batch, advantages, strict=True)]
    assert_logged(tmp_path / "out", {"actor/grad_norm": gradient_norm(torch.cat(terms).mean(), actor)})


def test_ppo_with_a_reward_model_and_kl_in_the_reward(tmp_path, small_server, on_server):
    settings = "actor.lora_rank=0 critic.lora_rank=0 kl.apply_to=reward kl.estimator=k1 ppo.gamma=0.9 ppo.lam=0.8"
    run(
        tmp_path,
        "out",
        *on_server,
        *EXPORTING,
        *PPO,
        *settings.split(),
        "reward.file=",
        f"reward.model={reward_model()}",
    )
    actor = load(transformers.AutoModelForCausalLM, exported(tmp_path / "out", 1))
    critic = load(transformers.AutoModelForSequenceClassification, exported(tmp_path / "out", 1, "critic"))
    reference = load(transformers.AutoModelForCausalLM, small_server.base_model)

    judge = load(transformers.AutoModelForSequenceClassification, reward_model())
    tokenizer = transformers.AutoTokenizer.from_pretrained(reward_model())
    for row in rows(tmp_path / "out", "rollouts"):
        chat = [*row["prompt"], {"role": "assistant", "content": row["reply"]}]
        score = judge(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
        assert row["reward"] == pytest.approx(score, abs=1e-4)

    scores, values, advantages = [], [], []
    for tokens, length, reward in episodes(tmp_path / "out", small_server.base_model):
        scores.append(logprobs(actor, tokens, length))
        values.append(critic.score(critic.model(tokens[:, :-1]).last_hidden_state)[0, -length:, 0])
        rewards = -0.3 * (scores[-1] - logprobs(reference, tokens, length))
        rewards[-1] += reward
        surprises = (rewards + 0.9 * torch.cat([values[-1][1:], torch.zeros(1)]) - values[-1]).tolist()
        advantages += [sum(0.72**k * surprise for k, surprise in enumerate(surprises[t:])) for t in range(length)]
    scores, values, advantages = torch.cat(scores), torch.cat(values), torch.tensor(advantages)
    value_loss = (values - (values.detach() + advantages)).square().mean() / 2
    policy_loss = -(scores * (advantages - advantages.mean()) / advantages.std()).mean()
    assert values.abs().mean() > 0.01
    expected = {"critic/value_mean": values.mean().item(), "critic/loss": value_loss.item()}
    norms = {
        "critic/grad_norm": gradient_norm(value_loss, critic),
        "actor/grad_norm": gradient_norm(policy_loss, actor),
    }
    assert_logged(tmp_path / "out", expected | norms)


@pytest.mark.parametrize("loss", ["gspo", "cispo"])
def test_rloo_with_an_entropy_bonus_and_dapos_lengths(tmp_path, small_server, on_server, loss):
    settings = (
        f"actor.lora_rank=0 actor.loss={loss} grpo.baseline=leave-one-out update.aggregation=constant kl.coefficient=0 "
        "actor.entropy_coefficient=0.2 rollout.temperature=1.3 rollout.samples_per_prompt=8 "
        "dapo.overlong_buffer=6 dapo.overlong_penalty=0.5 dapo.mask_cut_off=true"
    )
    run(tmp_path, "out", *on_server, *EXPORTING, *settings.split())
    actor = load(transformers.AutoModelForCausalLM, exported(tmp_path / "out", 1))
    batch = list(episodes(tmp_path / "out", small_server.base_model))
    groups = torch.tensor([reward - 0.5 * max(length - 2, 0) / 6 for _, length, reward in batch]).view(3, 8)
    advantages = (groups - (groups.sum(1, keepdim=True) - groups) / 7).flatten()

    terms, entropies = [], []
    for (tokens, length, _), advantage in zip(batch, advantages, strict=True):
        if tokens[0, -1] == 0:
            everything = distributions(actor, tokens, length, 1.3)
            entropies.append(-(everything.exp() * everything).sum(1))
            terms.append(-advantage * logprobs(actor, tokens, length, 1.3) - 0.2 * entropies[-1])
    assert 1 < len(terms) < len(batch)
    norm = gradient_norm(torch.cat(terms).sum() / (24 * MAX_TOKENS), actor)
    assert_logged(tmp_path / "out", {"actor/grad_norm": norm, "actor/entropy": torch.cat(entropies).mean().item()})


@pytest.mark.parametrize("shared", [False, pytest.param(True, marks=pytest.mark.long)])
def test_distillation_from_another_model(tmp_path, small_server, on_server, shared):
    folder = small_model("qwen3")
    settings = "algorithm=distill", f"teacher.model={folder}", "actor.lora_rank=0", "rollout.temperature=0.8"
    with ExitStack() as stack:
        if shared:
            both = stack.enter_context(LocalServer(small_server.base_model, "--base-model", str(folder)))
            settings += f"server.url={both.url}", f"teacher.server.url={both.url}"
        run(tmp_path, "out", *on_server, *EXPORTING, *settings, "kl.coefficient=0")
    student = load(transformers.AutoModelForCausalLM, exported(tmp_path / "out", 1))
    teacher = load(transformers.AutoModelForCausalLM, folder)
    batch = list(episodes(tmp_path / "out", small_server.base_model))
    own, taught = (torch.cat([logprobs(model, *reply[:2], 0.8) for reply in batch]) for model in (student, teacher))
    kl = (own - taught).detach()
    assert kl.mean() > 0.1
    norm = gradient_norm((kl * own).mean(), student)
    assert_logged(tmp_path / "out", {"kl/teacher": kl.mean().item(), "actor/grad_norm": norm})


def test_only_the_models_own_tokens_of_an_episode_carry_loss(tmp_path, small_server, on_server, monkeypatch):
    seen = []
    monkeypatch.setattr(batches, "examples", lambda batch, *_: seen.append(batch) or [])
    run(tmp_path, "out", *on_server, *EXPORTING, *ENVIRONMENT, "actor.lora_rank=0", "grpo.divide_by_std=false")
    actor = load(transformers.AutoModelForCausalLM, exported(tmp_path / "out", 1))
    reference = load(transformers.AutoModelForCausalLM, small_server.base_model)
    rollouts = seen[1].rollouts
    groups = torch.tensor(seen[1].rewards).view(3, 4)

    terms = []
    for index, advantage in enumerate((groups - groups.mean(1, keepdim=True)).flatten()):
        reply, own = rollouts.replies[index], []
        while len(own) < len(reply):
            own.append(True)
            if reply[len(own) - 1] == 0 and len(own) < len(reply):
                assert reply[len(own) : len(own) + 5] == [3, 5, 6, 0, 4]  # The user says "t5 t6".
                own += [False] * 5
        tokens = torch.tensor([rollouts.tokens(index)])
        now = logprobs(actor, tokens, len(reply))[own]
        gap = logprobs(reference, tokens, len(reply))[own].detach() - now
        terms.append(-advantage * now + 0.3 * (gap.exp() - gap - 1))
    assert rows(tmp_path / "out")[2]["episodes/turns"] > 1.2
    assert_logged(tmp_path / "out", {"actor/grad_norm": gradient_norm(torch.cat(terms).mean(), actor), "actor/kl": 0})
