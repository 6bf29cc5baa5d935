"""Each charted figure against a value worked out from the SDK's own results, and the route that scripts log to."""

import json

import numpy as np
import pytest
import tinker
import torch

from tests.api.helpers import BIG_STEP, PROMPT, Http, datum, new_trainer, text, train
from tinsmith.api.dashboard import requests
from tinsmith.store.runs import LOGGED_METRICS


@pytest.fixture(scope="module")
def http(server):
    with Http(server) as client:
        yield client


@pytest.fixture
def trainer(service, server):
    return new_trainer(service, server)


def curve(http, run_id, name, **query):
    return http.get(f"training_runs/{run_id}/curve", params={"name": name, **query}).raise_for_status().json()


def latest(http, trainer):
    """The last value of each figure, which the table and the chart must agree on."""
    figures = http.get(f"training_runs/{trainer.model_id}/overview").json()["latest"]
    assert figures == {name: curve(http, trainer.model_id, name)["value"][-1] for name in figures}
    return figures


def logprobs_of(*results):
    return np.concatenate([output["logprobs"].to_numpy() for result in results for output in result.loss_fn_outputs])


def assert_figures(found, expected):
    assert {name: found.get(name) for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-7)


@pytest.mark.parametrize("scale", [1, 0.125])
def test_the_loss_is_per_token_that_carries_weight_however_the_batch_is_split(http, trainer, scale):
    weights = scale * np.array([[0, 0, 0, 0, 1], [0, 0, 1, 1, 1]], np.float32)
    trainer.forward([datum([9, 8, 7])], "cross_entropy")
    passes = [trainer.forward_backward([datum(weights=row)], "cross_entropy") for row in weights]
    stepped = trainer.optim_step(BIG_STEP).result()
    results = [one.result() for one in passes]
    expected = {
        "loss": -logprobs_of(*results)[weights.ravel() > 0].mean(),
        "loss_sum": sum(result.metrics["loss:sum"] for result in results),
        "step_tokens": 10,
        "grad_norm": stepped.metrics["grad_norm"],
        "learning_rate": 0.01,
    }
    figures = latest(http, trainer)
    assert_figures(figures, expected)
    assert {name for name in figures if not name.startswith("time/")} == set(expected)
    train(trainer)
    assert curve(http, trainer.model_id, "loss", x="tokens")["x"] == [10, 15]


@pytest.mark.parametrize("inputs", [{"weights": np.ones(5, np.float32)}, {}], ids=["weights", "no weights"])
def test_the_stand_in_for_a_custom_loss_is_never_the_loss(http, trainer, inputs):
    def preference(_, logprobs):
        return -torch.nn.functional.logsigmoid(logprobs[0].sum() - logprobs[1].sum()), {}

    pair = [
        tinker.Datum(text(tokens[:-1]), {"target_tokens": tokens[1:], **inputs}) for tokens in (PROMPT, PROMPT[::-1])
    ]
    trainer.forward_backward_custom(pair, preference).result()
    trainer.optim_step(BIG_STEP).result()
    run = http.get(f"training_runs/{trainer.model_id}/overview").json()
    assert run["loss_fn"] == "custom" and "grad_norm" in run["latest"]
    assert not [name for name in run["latest"] if "loss" in name]


@pytest.mark.parametrize("loss", ["importance_sampling", "ppo", "cispo", "gspo", "ppo_kl"])
def test_an_unchanged_rl_script_gets_its_figures(http, service, trainer, loss):
    if loss == "ppo":
        sampler = service.create_sampling_client(trainer.save_weights_for_sampler("named").result().path).result()
    else:
        sampler = trainer.save_weights_and_get_sampling_client().result()
    params = tinker.SamplingParams(max_tokens=6, seed=1, stop=list(range(0, 100, 5)))
    replies = sampler.sample(text(), 12, params).result().sequences
    sampler.compute_logprobs(text()).result()
    service.create_sampling_client(base_model=http.base_model).result().sample(text(), 3, params).result()

    random, skipped = np.random.default_rng(0), np.zeros(len(PROMPT) - 1)
    lengths = [len(reply.tokens) for reply in replies]
    old = [np.array(reply.logprobs) + random.normal(0, 0.4, len(reply.tokens)) for reply in replies]
    per_reply = [0.0, *random.normal(size=11)]
    batch = []
    for reply, logprobs, advantage in zip(replies, old, per_reply, strict=True):
        ones = np.ones_like(logprobs)
        inputs = {"logprobs": logprobs, "advantages": advantage * ones}
        inputs |= {
            "gspo": {"sequence_ratio_mask": ones},
            "ppo_kl": {"weights": ones, "reference_logprobs": logprobs},
        }.get(loss, {})
        padded = {name: np.concatenate([skipped, row], dtype=np.float32) for name, row in inputs.items()}
        batch.append(datum([*PROMPT, *reply.tokens], **padded))
    config = None if loss == "importance_sampling" else {"clip_low_threshold": 0.9, "clip_high_threshold": 1.1}
    result = trainer.forward_backward(batch, loss, config).result()
    trainer.optim_step(BIG_STEP).result()

    new = [output["logprobs"].to_numpy()[len(skipped) :] for output in result.loss_fn_outputs]
    log_ratio, advantages = np.concatenate(new) - np.concatenate(old), np.repeat(per_reply, lengths)
    ratio = np.exp(log_ratio)
    if loss == "gspo":
        ratio = np.repeat([np.exp((after - before).mean()) for after, before in zip(new, old, strict=True)], lengths)
    clipped = -ratio.clip(0.9, 1.1) * advantages > -ratio * advantages
    if loss == "cispo":
        clipped = (abs(ratio - 1) > 0.1) & (advantages != 0)
    expected = {
        "loss": result.metrics["loss:sum"] / (len(advantages) if loss == "ppo_kl" else np.count_nonzero(advantages)),
        "logprob_gap": abs(log_ratio).mean(),
        "kl": (np.exp(log_ratio) - 1 - log_ratio).mean(),
        "entropy": -np.concatenate(old).mean(),
        "advantage_std": advantages.std(),
        "reply_tokens": np.mean(lengths),
        "cut_off_fraction": np.mean([reply.stop_reason == "length" for reply in replies]),
    }
    assert 0 < expected["cut_off_fraction"] < 1 and 0 < clipped.mean() < 1
    figures = latest(http, trainer)
    assert_figures(figures, expected)
    assert figures.get("clip_fraction") == (config and pytest.approx(clipped.mean()))
    phases = {name: seconds for name, seconds in figures.items() if name.startswith("time/") and name != "time/step"}
    assert phases.keys() >= {"time/sampling", "time/passes", "time/optimizer", "time/other"}
    assert ("time/publishing" in phases) == (loss != "ppo")
    assert min(phases.values()) > 0 and sum(phases.values()) == pytest.approx(figures["time/step"])


def test_a_script_logs_metrics_and_rollouts_beside_the_servers_figures(http, trainer):
    run_id, log = trainer.model_id, f"training_runs/{trainer.model_id}/log"
    train(trainer)
    rollout = {"prompt": [{"role": "user", "content": "<i>\0"}], "reply": "é", "reward": 1}
    assert http.call(log, metrics={"loss": 5}, rollouts=[rollout]) == {"step": 1}
    http.call(log, step=300, metrics={"loss": 1})
    http.call(log, step=300, metrics={"loss": 2}, rollouts=[{"reply": "later"}])
    http.call(log, step=0, metrics={"loss": None})
    http.post(log, content='{"step": 2, "metrics": {"loss": NaN}}').raise_for_status()
    logged = curve(http, run_id, "logged/loss")
    assert (logged["step"], logged["value"]) == ([0, 1, 2, 300], [None, 5, None, 2])
    figures = latest(http, trainer)
    assert figures["logged/loss"] == 2 and figures["loss"] not in (2, 5)
    rollouts = f"training_runs/{run_id}/rollouts"
    assert http.get(rollouts).json() == {"steps": [1, 300], "step": 300, "rollouts": [{"reply": "later"}]}
    assert http.get(rollouts, params={"step": 1}).json()["rollouts"] == [rollout]


def test_the_log_refuses_what_passes_its_limits_and_keeps_none_of_it(http, trainer):
    log = f"training_runs/{trainer.model_id}/log"
    http.call(log, metrics={f"m{index}": 1 for index in range(LOGGED_METRICS)})
    refused = [
        ({"metrics": {"m0": 2, "one more": 1}}, f"{LOGGED_METRICS} metrics"),
        ({"metrics": {"m" * 201: 1}}, "200 characters"),
        ({"metrics": {"m0": "high"}}, "number"),
        ({"metric": {"m0": 2}}, "metric"),
        ({"step": requests.LAST_STEP + 1}, str(requests.LAST_STEP)),
        ({"rollouts": [{}] * (requests.ROLLOUTS + 1)}, str(requests.ROLLOUTS)),
        ({"metrics": {"m0": 2}, "rollouts": [{"reply": "x" * requests.ROLLOUT_BYTES}]}, f"{requests.ROLLOUT_BYTES:,}"),
        ({"rollouts": [{"reply": "x" * requests.LOG_BYTES}]}, f"{requests.LOG_BYTES:,}"),
    ]
    for body, message in refused:
        response = http.post(log, content=json.dumps(body))
        assert response.status_code in (400, 413) and message in response.text, response.text
    assert curve(http, trainer.model_id, "logged/m0")["value"] == [1]
