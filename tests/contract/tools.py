"""Models, data and comparisons for the contract."""

import dataclasses
import functools

import numpy as np
import pytest

from tests.support.models import VOCAB
from tests.support.reference import Reference
from tinsmith.losses import LOSSES
from tinsmith.protocol.commands import Create, Delete, DropSnapshot, Publish, Run, Step
from tinsmith.protocol.sampling import SampleJob
from tinsmith.protocol.training import Adam, Examples, Segment
from tinsmith.weights.parameters import ModelSpec

TOLERANCE = 1e-4
LORA = ModelSpec(rank=8, seed=1)
OTHER_LORA = ModelSpec(rank=3, seed=2, alpha=6.0)
UNEVEN_LORA = ModelSpec(
    rank=6,
    seed=4,
    alpha=12.0,
    modules=(
        ("model.layers.0.mlp.down_proj", 2, 20.0),
        ("model.layers.1.mlp.up_proj", 6, 12.0),
        ("model.layers.3.self_attn.q_proj", 3, 6.0),
        ("model.layers.3.self_attn.v_proj", 4, 3.0),
        ("model.layers.3.mlp.up_proj", 1, 5.0),
        ("lm_head", 5, 4.0),
    ),
)
"""As an upload may be: some modules of some layers, each with its own rank and scale."""
FULL = ModelSpec(rank=0)
VALUE = ModelSpec(rank=8, seed=3, head="value")
FULL_VALUE = ModelSpec(rank=0, head="value")
LENGTHS = (17, 1, 33, 5, 2, 40, 9)
STEPS = (
    Adam(3e-3, beta1=0.9, beta2=0.95, eps=1e-2),
    Adam(2e-3, beta1=0.5, beta2=0.999, eps=3e-3, weight_decay=2.0, grad_clip_norm=20.0),
    Adam(4e-3, beta1=0.8, beta2=0.6, eps=3e-2, weight_decay=0.5, grad_clip_norm=1e6),
)
"""With a tiny `eps`, Adam would blow up the rounding error of each gradient that is nearly zero."""
CONFIGS = {
    "ppo_kl": dict(clip_low_threshold=0.85, clip_high_threshold=1.1, dual_clip=1.3, k1=0.1, k2=0.2, k3=0.3),
    "ppo": dict(clip_low_threshold=0.7, clip_high_threshold=1.1),
    "cispo": dict(clip_low_threshold=0.8, clip_high_threshold=1.3),
    "gspo": dict(clip_low_threshold=0.95, clip_high_threshold=1.05),
    "cispo_kl": dict(clip_low_threshold=0.8, clip_high_threshold=1.3, k3=0.3),
    "gspo_kl": dict(clip_low_threshold=0.95, clip_high_threshold=1.05, k3=0.3),
    "dro": dict(beta=0.4),
    "value": dict(clip_range=0.2),
}


def assert_scores_close(actual, expected):
    assert actual.dtype == np.float32
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE, equal_nan=False)


def assert_tensors_close(actual, expected, *, since=None):
    """Each tensor, or its change `since` earlier ones, is within the tolerance relative to its own norm."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        size = np.linalg.norm(tensor - since[name] if since else tensor)
        assert size > 0, f"{name} would match by default"
        assert (error := np.linalg.norm(actual[name] - tensor) / size) <= TOLERANCE, f"{name} is off by {error:.1e}"


def assert_all_zero(tensors):
    assert tensors
    assert [name for name, tensor in tensors.items() if tensor.any()] == []


@functools.cache
def trained_weights(folder, spec):
    """Weights as if after some training: none is zero, and none is the base model's."""
    generator = np.random.default_rng(spec.seed)
    return {
        name: (0 if "lora_" in name else tensor) + generator.normal(0, 0.04, tensor.shape).astype(np.float32)
        for name, tensor in Reference(folder, spec).read().items()
    }


def reference_for(folder, spec):
    """A new reference at `trained_weights`; for `None`, the base model."""
    return Reference(folder, spec, spec and trained_weights(folder, spec))


frozen_reference = functools.cache(reference_for)
"""A shared one, which must not be trained."""


@functools.cache
def make_examples(folder, spec, loss=None, seed=0, lengths=LENGTHS, width=1, temperature=1.0, entropy=None):
    """Ragged random datums. Old logprobs and values lie near the model's, so that some tokens clip and some do not."""
    generator, count = np.random.default_rng(seed), sum(lengths)
    loss = loss or ("value" if spec.head == "value" else "cross_entropy")
    tokens, targets = (generator.integers(VOCAB, size=size, dtype=np.int32) for size in (count, (count, width)))
    tokens[:2], targets[:2, 0] = (0, VOCAB - 1), (VOCAB - 1, 0)
    targets *= spec.head == "logits"
    config = LOSSES[loss].config | CONFIGS.get(loss, {})
    examples = Examples(np.array(lengths, np.int32), tokens, targets, loss, config, {}, temperature, entropy)

    def sparse(values):
        return values * (generator.random(values.shape) < 0.75)

    inputs = {
        "weights": sparse(generator.normal(0.5, 1, (count, width))),
        "advantages": sparse(generator.normal(0, 1, (count, 1))),
        "returns": generator.normal(0, 1, (count, 1)),
        "sequence_ratio_mask": sparse(np.ones((count, 1))),
        "sampler_probs": sparse(generator.uniform(0, 0.9 / width, (count, width))),
    }
    if loss != "cross_entropy":
        old = frozen_reference(folder, spec).run(examples)[:, :1] + generator.normal(0, 0.3, (count, 1))
        inputs |= {"logprobs": old, "values": old, "reference_logprobs": old + generator.normal(0, 1, (count, 1))}
    names = [*LOSSES[loss].inputs, *LOSSES[loss].optional_inputs, *["sampler_probs"] * (loss == "stable_reinforce")]
    names += ["entropy_weights"] * (entropy is not None)
    inputs |= {name: generator.normal(0, 1, (count, 1)) for name in names if name not in inputs}
    return dataclasses.replace(examples, inputs={name: inputs[name].astype(np.float32) for name in names})


@dataclasses.dataclass
class Outcome:
    """One pass of the reference."""

    examples: Examples
    scores: np.ndarray
    gradients: dict
    norm: float = 0.0
    after: dict | None = None
    """Each part, after the step that followed."""


@functools.cache
def expected_pass(folder, spec, loss=None, **options):
    reference, examples = reference_for(folder, spec), make_examples(folder, spec, loss, **options)
    return Outcome(examples, reference.run(examples, backward=True), reference.read("gradients"))


@functools.cache
def expected_steps(folder, spec):
    reference, outcomes = reference_for(folder, spec), []
    for seed, adam in enumerate(STEPS):
        examples = make_examples(folder, spec, seed=seed)
        outcome = Outcome(examples, reference.run(examples, True), reference.read("gradients"), reference.step(adam))
        outcome.after = {part: reference.read(part) for part in ("weights", "first_moments", "second_moments")}
        outcomes.append(outcome)
    return outcomes


def make_job(snapshot=None, prompt=21, max_tokens=12, seed=0, **options):
    """`prompt` is tokens, or the length of a fixed random text."""
    if isinstance(prompt, int):
        prompt = np.random.default_rng(0).integers(VOCAB, size=prompt)
    return SampleJob(snapshot, np.array(prompt, np.int32), max_tokens, seed, **options)


def pick(logprobs, ids):
    return np.take_along_axis(logprobs, ids.astype(np.int64), axis=1)


def reply_logprobs(reference, job, completion):
    """[generated, vocabulary]: the distribution behind each token of a reply."""
    text = np.concatenate([job.prompt, completion.tokens[:-1]])
    return reference.logprobs(text, job.temperature or 1.0)[len(job.prompt) - 1 :]


def check_logprobs(reference, job, result):
    assert len(result.completions) == job.num_samples
    for completion in result.completions:
        assert completion.tokens.dtype == np.int32
        expected = pick(reply_logprobs(reference, job, completion), completion.tokens[:, None])
        assert_scores_close(completion.logprobs, expected[:, 0])


class Tenant:
    """One model on a worker."""

    def __init__(self, worker, spec):
        self.worker, self.spec, self.id, self.snapshots = worker, spec, worker.new_name(), []

    def load(self, checkpoint=None, *parts):
        self.worker.call(Create(self.id, self.spec, checkpoint, parts))

    def run(self, examples, backward=True):
        (scores,) = self.worker.call(Run([Segment(self.id, examples)], backward))
        return scores

    def step(self, adam):
        return self.worker.call(Step(self.id, adam))

    def read(self, part="weights"):
        return self.worker.read(self.id, part)

    def save(self, *parts):
        return self.worker.save(self.id, *parts)

    def publish(self):
        self.snapshots.append(self.worker.new_name())
        self.worker.call(Publish(self.snapshots[-1], self.id))
        return self.snapshots[-1]


class Contract:
    @pytest.fixture
    def folder(self, worker):
        return worker.base_model

    @pytest.fixture
    def create(self, worker):
        """Makes tenants that last for one test: at `trained_weights`, at the given ones, or `new`."""
        tenants = []

        def create(spec, weights=None, *, new=False):
            tenants.append(tenant := Tenant(worker, spec))
            if new:
                tenant.load()
            else:
                tenant.load(worker.checkpoint(spec, weights or trained_weights(worker.base_model, spec)), "weights")
            return tenant

        yield create
        for tenant in tenants:
            for command in (*map(DropSnapshot, tenant.snapshots), Delete(tenant.id)):
                worker.call(command)
