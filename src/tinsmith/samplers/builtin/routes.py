"""The experts that the router chose for each cached token. They lie in pages, and so are shared as its keys are."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from tinsmith.families.description import ModelDescription
from tinsmith.kernels import upload
from tinsmith.models.blocks import ExpertContext


class RouteCache:
    """A token's *route* is its `top_k` experts in each mixture. It is kept in the token's cache slot."""

    def __init__(self, arch: ModelDescription, pages: int, page_size: int, device: torch.device) -> None:
        width = sum(mixture.top_k for mixture in arch.mixtures)
        self._routes = torch.empty(pages, page_size, width, dtype=torch.int16, device=device)

    @contextmanager
    def recording(self, slots: torch.Tensor) -> Iterator[ExpertContext]:
        """The context for one forward pass, whose rows have these cache slots."""
        choices = []

        def record(_: int, chosen: torch.Tensor) -> torch.Tensor:
            choices.append(chosen)
            return chosen

        yield ExpertContext(review=record)
        self._routes.flatten(0, 1).index_copy_(0, slots, torch.cat(choices, dim=1).to(torch.int16))

    def copy_pages(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        self._routes.index_copy_(0, targets, self._routes.index_select(0, sources))

    def read(self, pages: np.ndarray, length: int) -> np.ndarray:
        """The routes of a sequence's first `length` tokens."""
        routes = self._routes.index_select(0, upload(pages, self._routes.device))
        return routes.flatten(0, 1)[:length].numpy(force=True)
