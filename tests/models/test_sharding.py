import numpy as np
import pytest

from tests.support.models import tiny_model
from tinsmith.errors import UserError
from tinsmith.models.sharding import TensorShard, require_divisible
from tinsmith.weights.architecture import read_architecture
from tinsmith.weights.parameters import ModelSpec, trainable_shapes


@pytest.mark.parametrize("variant", ["qwen3", "llama-linear"])
@pytest.mark.parametrize("spec", [ModelSpec(0), ModelSpec(3), ModelSpec(3, head="value")])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_every_number_has_one_owner_and_fits_the_narrower_model(variant, spec, size):
    arch = read_architecture(tiny_model(variant))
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
    [({}, 3, "4 attention heads"), (dict(num_heads=12, num_kv_heads=3), 2, "3 key-value heads")],
)
def test_a_size_that_does_not_divide_is_refused(overrides, size, numbers):
    arch = read_architecture(tiny_model("qwen3"))
    with pytest.raises(UserError, match=f"the_key is {size}, .*{numbers}"):
        require_divisible(type(arch)(**vars(arch) | overrides), size, "the_key")
