"""Snapshots as the files that vLLM reads. They stay on disk, so that a server can be given them again."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tinsmith.samplers.builtin.scheduler import NOT_FINITE
from tinsmith.weights.architecture import Architecture
from tinsmith.weights.parameters import ModelSpec, adapted_modules, trainable_shapes
from tinsmith.weights.peft import CONFIG, TENSORS
from tinsmith.weights.shards import write_safetensors

OUTPUT_LAYER = ModelSpec(rank=1, train_attn=False, train_mlp=False)


@dataclass(eq=False)
class Snapshot:
    """Each has an adapter, if only of zeros: a server that has restarted then refuses its name.

    Without one, it would answer from whatever weights it holds.
    """

    adapter: Path
    weights: Path | None = None
    """All the weights, in place of the base model's."""
    rank: int = OUTPUT_LAYER.rank
    problem: str | None = None
    """Why it cannot be sampled from."""
    jobs: int = 0
    dropped: bool = False


class SnapshotStore:
    """Writes into `root`, which every server must see under the same path."""

    def __init__(self, root: Path, arch: Architecture) -> None:
        self._root, self._arch, self._count = root, arch, 0
        shapes, generator = trainable_shapes(arch, OUTPUT_LAYER), np.random.default_rng(0)
        zeros = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        noise = {name: generator.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
        self.base, self.noise = Snapshot(root / "base"), Snapshot(root / "noise")
        for snapshot, tensors in ((self.base, zeros), (self.noise, noise)):
            snapshot.adapter.mkdir(parents=True)
            self._write_adapter(snapshot.adapter, OUTPUT_LAYER, tensors)

    def write(self, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> Snapshot:
        """Runs the stream to its end whatever happens here, as the other ranks do."""
        self._count += 1
        folder, stream = self._root / str(self._count), iter(tensors)
        snapshot = Snapshot(folder, rank=spec.rank) if spec.is_lora else Snapshot(self.base.adapter, folder)
        arrays = ((name, _finite_array(tensor)) for name, tensor in stream)
        try:
            folder.mkdir()
            if spec.is_lora:
                self._write_adapter(folder, spec, {name: array.copy() for name, array in arrays})
            else:
                for index, (name, array) in enumerate(arrays):
                    write_safetensors(folder / f"{index:06}.safetensors", {name: array})
        except FloatingPointError:  # Kept from vLLM, where the NaN would stay in pages that others use next.
            snapshot.problem = NOT_FINITE
        except OSError as error:
            snapshot.problem = f"These weights could not be written for vLLM ({error.strerror}); save them again."
        except BaseException:
            self.delete(snapshot)
            raise
        if snapshot.problem:
            self.delete(snapshot)
        for _ in stream:
            pass
        return snapshot

    def delete(self, snapshot: Snapshot) -> None:
        shutil.rmtree(snapshot.weights or snapshot.adapter, ignore_errors=True)

    def _write_adapter(self, folder: Path, spec: ModelSpec, tensors: dict[str, np.ndarray]) -> None:
        modules = sorted({module.rpartition(".")[2] for module in adapted_modules(self._arch, spec)})
        (folder / CONFIG).write_text(json.dumps({"r": spec.rank, "lora_alpha": spec.alpha, "target_modules": modules}))
        write_safetensors(folder / TENSORS, tensors)


def _finite_array(tensor: Any) -> np.ndarray:
    """Of NumPy's, torch's or JAX's array. Torch's own `numpy()` would stop the trainer from freeing the tensor."""
    array = np.from_dlpack(tensor.detach().cpu()) if hasattr(tensor, "detach") else np.asarray(tensor)
    if not np.isfinite([array.min(), array.max()]).all():
        raise FloatingPointError
    return array
