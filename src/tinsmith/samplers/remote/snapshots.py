"""Snapshots as the files that a server reads. They stay on disk, so that it can be given them again."""

import json
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import TensorSpec, lora_tensors
from tinsmith.samplers.builtin.scheduler import NOT_FINITE
from tinsmith.weights.parameters import ModelSpec, adapted_weights, at_one_scale, trainable_shapes, with_rank
from tinsmith.weights.peft import CONFIG, TENSORS
from tinsmith.weights.shards import write_safetensors

OUTPUT_LAYER = ModelSpec(rank=1, train_attn=False, train_mlp=False)
"""The smallest adapter: rank 1, on the output layer alone."""


@dataclass(eq=False)
class Snapshot:
    """Published weights on disk, and how many jobs still use them.

    Each has an adapter, if only of zeros: a server that has restarted then refuses its name. Without one, it would
    answer from whatever weights it holds.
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
    """Writes and deletes snapshots in `root`, which every server must see under the same path.

    `reader` names the kind of server, for messages. `check_base` raises `UserError` if the base model's files, which a
    server reads again after it has held other full weights, are no longer those that it started from.
    """

    def __init__(
        self,
        root: Path,
        arch: ModelDescription,
        reader: str = "the inference server",
        check_base: Callable[[], None] = lambda: None,
    ) -> None:
        self.check_base = check_base
        self._root = root
        self._arch = arch
        self._reader = reader
        self._written = 0
        shapes = trainable_shapes(arch, OUTPUT_LAYER)
        generator = np.random.default_rng(0)
        zeros = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        noise = {name: generator.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
        self.base = self._write_output_adapter(root / "base", zeros)
        """The base model, as an adapter that changes nothing."""
        self.noise = self._write_output_adapter(root / "noise", noise)
        """An adapter that must change a server's logprobs, for testing it."""

    def write(self, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> Snapshot:
        """Runs the stream to its end whatever happens here, as the other ranks do."""
        self._written += 1
        folder = self._root / str(self._written)
        if spec.is_lora:
            snapshot = Snapshot(adapter=folder, rank=spec.rank)
        else:
            snapshot = Snapshot(adapter=self.base.adapter, weights=folder)
        stream = iter(tensors)
        arrays = ((name, _finite_array(tensor)) for name, tensor in stream)
        try:
            folder.mkdir()
            if spec.is_lora:
                self._write_adapter(folder, spec, {name: array.copy() for name, array in arrays})
            else:
                for index, (name, array) in enumerate(arrays):
                    write_safetensors(folder / f"{index:06}.safetensors", {name: array})
        except FloatingPointError:
            # Kept from the server, where the NaN would stay in pages that others use next.
            snapshot.problem = NOT_FINITE
        except OSError as error:
            reason = error.strerror
            snapshot.problem = f"These weights could not be written for {self._reader} ({reason}); save them again."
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

    def _write_output_adapter(self, folder: Path, tensors: dict[str, np.ndarray]) -> Snapshot:
        folder.mkdir(parents=True)
        self._write_adapter(folder, OUTPUT_LAYER, tensors)
        return Snapshot(folder)

    def _write_adapter(self, folder: Path, spec: ModelSpec, tensors: dict[str, np.ndarray]) -> None:
        adapted = adapted_weights(self._arch, spec)
        if spec.modules:  # A server knows one rank and one scale for an adapter.
            tensors = {name: with_rank(name, tensor, spec.rank) for name, tensor in at_one_scale(spec, tensors.items())}
            for weight in self._left_out_of_fused(adapted):
                adapted.append(weight)
                for matrix in lora_tensors(weight, spec.rank):
                    tensors[matrix.name] = np.zeros(matrix.shape, np.float32)
        # PEFT's config names the adapted modules by the last part of their paths.
        modules = sorted({weight.module.rpartition(".")[2] for weight in adapted})
        config = {"peft_type": "LORA", "r": spec.rank, "lora_alpha": spec.alpha, "target_modules": modules}
        (folder / CONFIG).write_text(json.dumps(config))
        write_safetensors(folder / TENSORS, tensors)

    def _left_out_of_fused(self, adapted: list[TensorSpec]) -> list[TensorSpec]:
        """The weights without an adapter that are fused with one that has it, such as `k_proj` beside `q_proj`.

        A server stacks their adapters too. Where one is missing, it may fail or pass over the others.
        """
        fused = {weight.parameter for weight in adapted}
        return [weight for weight in self._arch.tensors.values() if weight.parameter in fused and weight not in adapted]


def _finite_array(tensor: Any) -> np.ndarray:
    """NumPy's, torch's or JAX's array as NumPy's. Raises `FloatingPointError` if it holds a NaN or an infinity."""
    is_torch = hasattr(tensor, "detach")
    # Torch's own `numpy()` would stop the trainer from freeing the tensor.
    array = np.from_dlpack(tensor.detach().cpu()) if is_torch else np.asarray(tensor)
    if not np.isfinite([array.min(), array.max()]).all():
        raise FloatingPointError
    return array
