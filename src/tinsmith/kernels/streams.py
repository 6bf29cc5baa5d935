"""Running independent work side by side on a GPU, which a small batch leaves mostly idle."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch


def side_by_side(device: torch.device, *branches: Callable[[], Any]) -> list[Any]:
    """Each branch's result. On a GPU, all but the first run on streams of their own, and end before any later work."""
    if device.type != "cuda":
        return [branch() for branch in branches]
    main = torch.cuda.current_stream(device)
    sides = [_side_stream(main, number) for number in range(1, len(branches))]
    for side in sides:
        side.wait_stream(main)
    results = [branches[0]()]
    for side, branch in zip(sides, branches[1:], strict=True):
        with torch.cuda.stream(side):
            results.append(branch())
    for side in sides:
        main.wait_stream(side)
    return results


@cache
def _side_stream(main: torch.cuda.Stream, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(main.device, priority=-1)
