"""One of two ranks: prints the memory that loading and a weight sync take, and how a stuck collective ends."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tinsmith.backends import gather
from tinsmith.backends.base import Ranks
from tinsmith.backends.fsdp import build
from tinsmith.devices import collectives
from tinsmith.protocol.settings import BackendConfig, WorkerSettings
from tinsmith.weights.parameters import ModelSpec


class Meter(TorchDispatchMode):
    """The bytes of the tensors made under it: at their peak, and still alive."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    @property
    def alive(self):
        self.sizes = {storage: size for storage, size in self.sizes.items() if not storage.expired()}
        return sum(self.sizes.values())

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented
        result = operation(*arguments, **options or {})
        if operation is not torch.ops.aten.lift_fresh.default:
            given = storages((arguments, options))
            if made := {storage: size for storage, size in storages(result).items() if storage not in given}:
                self.sizes |= made
                self.peak = max(self.peak, self.alive)
        return result


def storages(tree):
    found = [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.is_cpu]
    return {StorageWeakRef(storage): storage.nbytes() for storage in found}


def main(folder, rendezvous, rank):
    config = BackendConfig(
        fully_sharded_data_parallel_size=2, sampler_tensor_parallel_size=2, sample_max_num_sequences=1
    )
    gather.BUCKET_BYTES = 1 << 16
    with Meter() as loading:
        backend = build(WorkerSettings(folder, config=config), Path(folder), Ranks(rank, 2, rank, rendezvous))
    figures = {"loading": loading.peak, "loaded": loading.alive}
    spec = ModelSpec(rank=0)
    backend.trainer.create("model", spec)
    backend.sampler.publish("first", spec, backend.trainer.weights("model"))
    with Meter() as sync:
        backend.sampler.publish("second", spec, backend.trainer.weights("model"))
    figures |= {"sync": sync.peak, "snapshot": sync.alive}

    collectives.COLLECTIVE_TIMEOUT = timedelta(seconds=5)
    collectives.neighbours.cache_clear()
    dist.barrier()
    group = collectives.neighbours(2)
    if rank == 0:
        try:
            collectives.sum_together([torch.ones(1)], group)
        except RuntimeError as error:
            figures["stuck"] = str(error)
    dist.barrier()
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
