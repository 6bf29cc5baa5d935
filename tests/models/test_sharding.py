import numpy as np
import pytest

from tests.support.models import tiny_model
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.models.sharding import TensorShard, require_divisible
from tinsmith.weights.parameters import ModelSpec, trainable_shapes


@pytest.mark.parametrize("variant", ["qwen3", "llama-linear"])
@pytest.mark.parametrize("spec", [ModelSpec(0), ModelSpec(3), ModelSpec(3, head="value")])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_every_number_has_one_owner_and_fits_the_narrower_model(variant, spec, size):
    arch = read_description(tiny_model(variant))
    shards = [TensorShard(arch, rank, size) for rank in range(size)]
    local = trainable_shapes(shards[0].local, spec)
    for name, shape in trainable_shapes(arch, spec).items():
        owners, holders = np.zeros(shape), np.zeros(shape)
        for shard in shards:
            shard.take(name, owners)[:] += shard.owns(name)
            shard.take(name, holders)[:] += 1
        assert (owners == 1).all() and (holders == shards[0].copies(name)).all(), name
        assert shards[0].take(name, owners).shape == local[name], name


@pytest.mark.parametrize(
    ("overrides", "size", "numbers"),
    [
        ({}, 3, "4 attention heads"),
        (dict(hidden_size=48, num_attention_heads=12, num_key_value_heads=3), 2, "3 key-value heads"),
    ],
)
def test_a_size_that_does_not_divide_is_refused(overrides, size, numbers):
    arch = read_description(tiny_model("qwen3", **overrides))
    with pytest.raises(UserError, match=f"the_key is {size}, .*{numbers}"):
        require_divisible(arch, size, "the_key")


def test_an_unknown_tensor_is_not_taken_for_a_replicated_one():
    with pytest.raises(KeyError):
        TensorShard(read_description(tiny_model("qwen3")), 0, 2).region("model.layers.0.mlp.experts.weight")
