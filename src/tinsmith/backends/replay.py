"""Replaying the sampler's routes in a torch trainer, and counting how often its own router would have differed."""

from collections.abc import Sequence

import numpy as np
import torch

from tinsmith.batching.packed import PackedBatch
from tinsmith.families.experts import ExpertsConfig
from tinsmith.kernels import upload
from tinsmith.models.blocks import Review
from tinsmith.protocol.training import NO_ROUTE, ROUTES


def sampled_routes(batch: PackedBatch) -> np.ndarray | None:
    """The input `ROUTES` for each row of a batch, or `None` if no datum has it."""
    routes = None
    start = 0
    for part in batch.slices:
        rows = batch.scored_rows[start : start + len(part)]
        start += len(part)
        own = part.examples.inputs.get(ROUTES)
        if own is None:
            continue
        if routes is None:
            routes = np.full((len(batch), own.shape[1]), NO_ROUTE, own.dtype)
        is_known = own[:, 0] != NO_ROUTE
        routes[rows[is_known]] = own[is_known]
    return routes


class RouteReplay:
    """One rank's replays. A *choice* is one token's experts in one layer."""

    def __init__(self, mixtures: Sequence[ExpertsConfig], device: torch.device) -> None:
        self._top_ks = [mixture.top_k for mixture in mixtures]
        self._device = device
        self._counts = torch.zeros(2, dtype=torch.int64, device=device)
        """The choices that were replayed, and those of them that differed."""

    def review_for(self, routes: np.ndarray | None) -> Review | None:
        """For a forward pass over rows with these routes."""
        if routes is None:
            return None
        by_mixture = upload(routes, self._device).split(self._top_ks, dim=1)
        counted: set[int] = set()

        def review(index: int, chosen: torch.Tensor) -> torch.Tensor:
            sampled = by_mixture[index].long()
            is_known = sampled[:, 0] != NO_ROUTE
            if index not in counted:  # The backward pass may run a layer again.
                counted.add(index)
                differs = (sampled.sort().values != chosen.sort().values).any(dim=1)
                self._counts += torch.stack([is_known.sum(), (is_known & differs).sum()])
            return sampled.where(is_known[:, None], chosen)

        return review

    def gauges(self) -> dict[str, float]:
        if not self._top_ks:
            return {}
        replayed, differing = self._counts.tolist()
        return {"expert_choices_replayed_total": replayed, "expert_choices_differing_total": differing}
