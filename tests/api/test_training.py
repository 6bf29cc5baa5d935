"""Training through the SDK: what arrives, what is refused, and what comes back."""

import numpy as np
import pytest
import tinker
import torch
from tinker import types
from tinker.proto.response_conv import deserialize_forward_backward_output

from tests.api.helpers import BIG_STEP, PROMPT, Http, close, datum, json_pass, logprobs, new_trainer, text, train
from tests.support.models import VOCAB, tiny_model
from tests.support.reference import Reference
from tinsmith.launch import connect
from tinsmith.protocol.training import Adam, Examples
from tinsmith.weights.architecture import read_architecture
from tinsmith.weights.parameters import ModelSpec, random_weights

ONES = np.ones(5, np.float32)
POLICY = {"logprobs": np.linspace(-7.5, -5.5, 5, dtype=np.float32), "advantages": np.float32([1, -2, 3, -1, 2])}


def reference_for(spec):
    folder = tiny_model("qwen3")
    return Reference(folder, spec, dict(random_weights(read_architecture(folder), spec)))


def examples(loss, config, inputs):
    columns = {name: values[:, None] for name, values in inputs.items()}
    return Examples(np.int32([5]), np.int32(PROMPT[:-1]), np.int32(PROMPT[1:])[:, None], loss, config, columns)


def test_every_loss_and_every_field_of_adam_and_lora_reach_the_model(service, server):
    trainer = new_trainer(service, server, rank=3, seed=7, train_mlp=False)
    reference = reference_for(ModelSpec(3, 7, train_mlp=False))
    clip = {"clip_low_threshold": 0.7, "clip_high_threshold": 1.1}
    steps = [
        ("cross_entropy", {}, {"weights": POLICY["advantages"]}),
        ("importance_sampling", {}, POLICY),
        ("ppo", clip, POLICY),
        ("cispo", clip, POLICY),
        ("dro", {"beta": 0.3}, POLICY),
        ("gspo", {"clip_low_threshold": 0.01, "clip_high_threshold": 99.0}, POLICY | {"sequence_ratio_mask": ONES}),
    ]
    for index, (loss, config, inputs) in enumerate(steps):
        adam = Adam(0.002 * (index + 1), 0.5 + index / 20, 0.8 + index / 50, 1e-3, 0.5 * index, 1.0 * index)
        result = trainer.forward_backward([datum(**inputs)], loss, config)
        trainer.optim_step(types.AdamParams(**vars(adam)))
        expected = reference.run(examples(loss, config, inputs), backward=True)
        close(result.result().loss_fn_outputs[0]["logprobs"].data, expected[:, 0])
        reference.step(adam)
    close(logprobs(trainer), reference.run(examples("cross_entropy", {}, {}))[:, 0])


def test_temperature_entropy_and_each_tokens_loss(service, server):
    trainer = new_trainer(service, server)
    everything = reference_for(ModelSpec(4, 1)).logprobs(PROMPT[:-1], temperature=0.5)
    expected = everything[np.arange(5), PROMPT[1:]]
    entropy = -(np.exp(everything) * everything).sum(axis=1)
    config = {"temperature": 0.5, "entropy_coefficient": 0.25}
    policy = {"logprobs": np.float32([0, 0, *expected[2:]]), "advantages": np.float32([0, 0, 0, 2, -1])}
    given = np.float32([1, 0, 0, 0.5, 0])
    result = trainer.forward([datum(**policy), datum(**policy, entropy_weights=given)], "ppo", config).result()
    sampled = np.float32([0, 0, 1, 1, 1])
    for output, weights in zip(result.loss_fn_outputs, (sampled, given), strict=True):
        close(output["logprobs"].data, expected)
        close(output["entropy"].data, entropy)
        close(output["elementwise_loss"].data, -policy["advantages"] - 0.25 * weights * entropy)
    total = (sampled + given) @ entropy
    metrics = {"loss:sum": -2 - 0.25 * total, "entropy:sum": total, "entropy_weights:sum": 4.5}
    assert result.metrics == pytest.approx(metrics, abs=1e-4)

    wide = datum(target_tokens=np.arange(10).reshape(5, 2), weights=np.full((5, 2), 0.25, np.float32))
    result = trainer.forward([wide, datum()], "cross_entropy", config | {"entropy_coefficient": 0}).result()
    for output, weight in zip(result.loss_fn_outputs, (0.25, 1), strict=True):
        close(output["entropy"].to_numpy(), entropy)
        np.testing.assert_allclose(output["elementwise_loss"].to_numpy(), -weight * output["logprobs"].to_numpy())
    assert result.metrics["entropy_weights:sum"] == 7.5
    (plain,) = trainer.forward([datum()], "cross_entropy").result().loss_fn_outputs
    assert plain.keys() == {"logprobs", "elementwise_loss"}


@pytest.mark.parametrize(
    ("config", "inputs", "message"),
    [
        ({"temperature": 0}, {}, "temperature must be from 0.01 to 100"),
        ({"temperature": 1e9}, {}, "temperature must be from 0.01 to 100"),
        ({}, {"entropy_weights": ONES}, "entropy_weights needs the loss_fn_config key entropy_coefficient"),
        ({"entropy_coefficient": 1}, {"entropy_weights": ONES * np.inf}, "entropy_weights has inf"),
        ({"entropy_coefficient": 1}, {"entropy_weights": ONES[:4]}, "Datum 0: entropy_weights"),
    ],
)
def test_a_bad_temperature_or_entropy_is_refused(service, server, config, inputs, message):
    with pytest.raises(tinker.RequestFailedError, match=message):
        new_trainer(service, server).forward([datum(weights=ONES, **inputs)], "cross_entropy", config).result()


def test_wide_sparse_and_plain_targets_share_a_request_and_keep_their_shapes(service, server, base):
    wide = np.arange(15).reshape(5, 3) + 20
    sparse = torch.zeros(5, 40, dtype=torch.int64)
    sparse[1, 3], sparse[4, 39] = 17, 300
    data = [
        datum(),
        datum(target_tokens=wide, weights=np.full((5, 3), 0.5, np.float32)),
        datum(target_tokens=sparse, weights=(sparse > 0) * -2.0),
        datum(target_tokens=wide[:, :1], weights=ONES[:, None]),
    ]
    assert data[2].loss_fn_inputs["weights"].sparse_crow_indices is not None
    result, table, loss = (
        new_trainer(service, server).forward_backward(data, "cross_entropy").result(),
        base.logprobs(PROMPT[:-1]),
        0,
    )
    for given, output in zip(data, result.loss_fn_outputs, strict=True):
        targets = given.loss_fn_inputs["target_tokens"].to_numpy()
        expected = np.take_along_axis(table, targets.reshape(5, -1), 1).reshape(targets.shape)
        assert output["logprobs"].shape == list(targets.shape)
        close(output["logprobs"].to_numpy(), expected)
        loss -= (expected * given.loss_fn_inputs["weights"].to_numpy()).sum()
    assert result.metrics["loss:sum"] == pytest.approx(loss, abs=1e-3)


IMAGE = types.ModelInput(chunks=[types.ImageChunk(data=b"x", format="png")])
BAD = {
    "Datum 1: model_input has the token 509 at position 2": (datum([1, 2, VOCAB, 3]), "cross_entropy"),
    "Datum 1: target_tokens has the token -100 at position 1": (datum([1, 2, -100]), "cross_entropy"),
    r"Datum 1: weights has the shape \[4\]": (datum(weights=ONES[:4]), "cross_entropy"),
    "Datum 1: weights has nan at position 0": (datum(weights=ONES * np.nan), "cross_entropy"),
    "Datum 1: model_input has 2049 tokens.* 2048": (datum([1] * 2050), "cross_entropy"),
    "Datum 1: model_input holds an image": (types.Datum(IMAGE, datum().loss_fn_inputs), "cross_entropy"),
    "Datum 1: .* has no input 'mask'": (datum(weights=ONES, mask=ONES), "cross_entropy"),
    "Datum 0: the loss ppo needs the input logprobs": (datum(), "ppo"),
    "The loss 'hinge' is unknown": (datum(), "hinge"),
    "no loss_fn_config key 'beta'": (datum(), "cross_entropy", {"beta": 1.0}),
}


def test_bad_input_fails_alone_adds_nothing_and_the_client_goes_on(service, server):
    troubled, calm = new_trainer(service, server), new_trainer(service, server)
    for trainer in (troubled, calm):
        trainer.forward_backward([datum([9, 8, 7])], "cross_entropy")
    for message, (bad, *loss) in BAD.items():
        with pytest.raises(tinker.RequestFailedError, match=message):
            troubled.forward_backward([datum([30, 31, 32]), bad], *loss).result()
    for message, params in {"beta2": types.AdamParams(beta2=1), "dimuon": types.DimuonParams(learning_rate=1)}.items():
        with pytest.raises(tinker.RequestFailedError, match=message):
            troubled.optim_step(params).result()
    with pytest.raises(tinker.RequestFailedError, match="cannot name a checkpoint"):
        troubled.save_state("../x").result()
    troubled.forward([datum([40, 41, 42])], "cross_entropy")
    before = logprobs(calm)
    train(troubled)
    train(calm)
    close(logprobs(troubled), logprobs(calm))
    assert abs(logprobs(calm) - before).max() > 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base_model": "Qwen/Qwen3-8B"}, "Qwen/Qwen3-8B.* is not served here"),
        ({"rank": 257}, "257 .* 256"),
        ({"rank": -1}, "lora_config.rank"),
        ({"rank": 0, "train_mlp": False}, "rank=0 trains every weight"),
        ({"optimizer": types.DimuonOptimizerConfig()}, "dimuon is not supported"),
        ({"user_metadata": {"head": "reward"}}, "the head .*reward"),
    ],
)
def test_a_model_that_cannot_be_made_is_refused_at_once(service, server, options, message):
    with pytest.raises(tinker.BadRequestError, match=message):
        service.create_lora_training_client(**{"base_model": server.base_model, **options}).result()


def test_unknown_paths_are_named(service):
    for resume in (service.create_training_client_from_state, service.create_sampling_client):
        with pytest.raises(tinker.NotFoundError, match="tinker://no/weights/such"):
            resume("tinker://no/weights/such").result()


def test_a_value_model_returns_values(service, server):
    critic = new_trainer(service, server, user_metadata={"head": "value"})
    inputs = {"returns": ONES * 2, "weights": ONES}
    result = critic.forward_backward([types.Datum(text(PROMPT[:-1]), inputs)], "value").result()
    expected = reference_for(ModelSpec(4, 1, head="value")).run(examples("value", {}, inputs))[:, 0]
    close(result.loss_fn_outputs[0]["values"].data, expected)
    assert result.metrics["loss:sum"] == pytest.approx(((expected - 2) ** 2).sum() / 2, abs=1e-3)
    with pytest.raises(tinker.RequestFailedError, match="needs a logits head"):
        train(critic)


def test_rank_zero_trains_every_weight(service, server):
    trainer, reference = new_trainer(service, server, rank=0), reference_for(ModelSpec(0))
    adam = Adam(learning_rate=1e-3, eps=1e-3)
    trainer.forward_backward([datum()], "cross_entropy")
    trainer.optim_step(types.AdamParams(**vars(adam)))
    reference.run(batch := examples("cross_entropy", {}, {"weights": ONES}), backward=True)
    reference.step(adam)
    close(logprobs(trainer), reference.run(batch)[:, 0])
    assert not trainer.get_info().is_lora


def test_stable_reinforce_on_its_own_samples_is_reinforce(service, server):
    stable, plain = new_trainer(service, server), new_trainer(service, server)
    sampler = stable.save_weights_and_get_sampling_client(record_stability_info=True).result()
    [reply] = sampler.sample(text(), 1, types.SamplingParams(max_tokens=4, seed=1, stop=[])).result().sequences
    tokens, advantages = PROMPT + reply.tokens, np.float32([0] * 5 + [2] * 4)
    bare = datum(tokens, logprobs=np.float32([0] * 5 + reply.logprobs), advantages=advantages)

    def spans(offset, prompt, sampled):
        return [
            types.PromptProvenanceSpan(sequence_id=reply.sequence_id, offset=offset, length=prompt),
            types.SampledProvenanceSpan(sequence_id=reply.sequence_id, length=sampled),
        ]

    with pytest.raises(tinker.RequestFailedError, match=r"Datum 0: .*with_provenance"):
        stable.forward_backward([bare], "stable_reinforce").result()
    result = stable.forward_backward([bare.with_provenance(spans(0, 6, 3), spans(1, 5, 4))], "stable_reinforce")
    plain.forward_backward([datum(tokens, weights=advantages)], "cross_entropy")
    for trainer in (stable, plain):
        trainer.optim_step(types.AdamParams(learning_rate=0.01, eps=1.0))
    close(result.result().loss_fn_outputs[0]["logprobs"].data[5:], reply.logprobs)
    close(logprobs(stable), logprobs(plain))


def test_a_compressed_batch_that_the_sdk_splits_gives_the_update_of_the_whole(guarded):
    service = connect(guarded.url, guarded.alice)
    split, whole = new_trainer(service, guarded), new_trainer(service, guarded)
    result = split.forward_backward([datum([5, 6], weights=ONES[:1] / 1024)] * 1024 + [datum([7, 8])], "cross_entropy")
    whole.forward_backward([datum([5, 6]), datum([7, 8])], "cross_entropy")
    for trainer in (split, whole):
        trainer.optim_step(types.AdamParams(learning_rate=0.01, eps=1e-2))
    assert len(result.result().loss_fn_outputs) == 1025
    assert split._request_id_counter == 3
    close(logprobs(split), logprobs(whole))


def test_json_requests_out_of_order_and_repeated_run_once_in_order(service, server):
    expected = new_trainer(service, server)
    train(expected)
    with Http(server) as http:
        _, model = http.new_model()
        last = http.call("forward", model_id=model, seq_id=3, forward_input=json_pass())
        http.call("optim_step", model_id=model, seq_id=2, adam_params=BIG_STEP.model_dump())
        first = {"model_id": model, "seq_id": 1, "forward_backward_input": json_pass()}
        assert http.call("forward_backward", **first) == http.call("forward_backward", **first)
        result = deserialize_forward_backward_output(http.wait(last).content)
    close(result.loss_fn_outputs[0]["logprobs"].data, logprobs(expected))


def test_shuffled_groups_get_their_own_logprobs_and_one_update(service, server):
    generator = np.random.default_rng(0)
    prompts = generator.integers(VOCAB, size=(2, 400))
    texts = [np.append(prompts[index % 2], generator.integers(VOCAB, size=50 + index)) for index in range(8)]
    tokens = np.int32(np.concatenate([each[:-1] for each in texts]))
    targets = np.int32(np.concatenate([each[1:] for each in texts]))[:, None]
    lengths = np.int32([len(each) - 1 for each in texts])
    apart = Examples(lengths, tokens, targets, "cross_entropy", {}, {"weights": np.ones(targets.shape, np.float32)})
    trainer = new_trainer(service, server)
    reference = reference_for(ModelSpec(4, 1))
    adam = Adam(0.01, eps=1e-2)

    outputs = trainer.forward_backward([datum(each) for each in texts], "cross_entropy").result().loss_fn_outputs
    close(np.concatenate([output["logprobs"].data for output in outputs]), reference.run(apart, backward=True)[:, 0])
    trainer.optim_step(types.AdamParams(**vars(adam)))
    reference.step(adam)
    close(logprobs(trainer), reference.run(examples("cross_entropy", {}, {}))[:, 0])
