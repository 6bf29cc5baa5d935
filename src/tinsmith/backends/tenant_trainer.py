"""The half of a trainer that the torch backends share: its tenants, and which of them are on the device."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from tinsmith.backends.memory import MemoryPlan
from tinsmith.backends.tenant import TenantState
from tinsmith.batching.planner import share_prefixes
from tinsmith.batching.slices import SegmentSlice, whole_slices
from tinsmith.devices.collectives import world_size
from tinsmith.devices.offload import DeviceCache
from tinsmith.models.adapter import AdapterStream
from tinsmith.protocol.settings import BackendConfig
from tinsmith.protocol.training import Adam, Segment
from tinsmith.weights.parameters import Part


class TenantTrainer:
    """All of a `Trainer` but `create` and `run`, which a backend adds."""

    def __init__(self, config: BackendConfig, plan: MemoryPlan, device: torch.device) -> None:
        self._config = config
        self._plan = plan
        self._device = device
        self._tenants: dict[str, TenantState] = {}
        self._cache = DeviceCache(plan.adapter_bytes, config.max_lora_adapters)

    def delete(self, model_id: str) -> None:
        self._cache.forget(self._tenants.pop(model_id))

    def write(self, model_id: str, part: Part, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
        self._on_device(model_id).write_part(part, tensors)

    def read(self, model_id: str, part: Part) -> Iterator[tuple[str, np.ndarray]]:
        return self._on_device(model_id).read_part(part)

    def weights(self, model_id: str) -> Iterator[tuple[str, torch.Tensor]]:
        tenant = self._on_device(model_id)
        tensors = tenant.whole_tensors("weights")
        return AdapterStream(tensors, tenant.adapter) if tenant.adapter and world_size() == 1 else tensors

    def step(self, model_id: str, adam: Adam, number: int) -> float:
        return self._on_device(model_id).step(adam, number)

    def idle(self) -> None:
        if self._config.offload:
            self._offload()
            torch.cuda.empty_cache()  # Or another process on the GPU would gain nothing.

    def gauges(self) -> dict[str, float]:
        gauges = {
            "adapters_on_device": float(len(self._cache)),
            "offloaded_bytes": self._offloaded_bytes() if self._config.offload else 0,
        }
        if self._device.type == "cuda":
            gauges["device_memory_bytes"] = torch.cuda.memory_reserved(self._device)
        return gauges

    def _slices(self, segments: Sequence[Segment]) -> list[SegmentSlice]:
        """A pass before it is dealt and cut."""
        slices = whole_slices(segments)
        return slices if self._config.share_prefixes is False else share_prefixes(slices)

    def _stretched_tokens(self, claimed: int, max_tokens: int, gain: float) -> int:
        """As in the memory plan, unless the settings forbid a larger micro-batch, or recomputing."""
        if self._config.max_tokens_per_micro_batch:
            return self._config.max_tokens_per_micro_batch
        if self._config.gradient_checkpointing is False:
            gain = 1
        return self._plan.stretched_tokens(claimed, max_tokens, gain)

    def _on_device(self, model_id: str) -> TenantState:
        tenant = self._tenants[model_id]
        self._cache.require([tenant])
        return tenant

    def _offload(self) -> None:
        """Move all that the `offload` option covers to host memory."""
        self._cache.evict_all()

    def _offloaded_bytes(self) -> int:
        return sum(tenant.offloaded_bytes for tenant in self._tenants.values())
