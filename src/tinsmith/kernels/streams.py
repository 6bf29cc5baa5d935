"""Running independent work side by side on a GPU, which a small batch leaves mostly idle."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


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


def in_background(device: torch.device, work: Callable[[], Result]) -> Callable[[], Result]:
    """Start some work, and return a function that gives its result. Only what follows that call waits for it."""
    if device.type != "cuda":
        result = work()
        return lambda: result
    main = torch.cuda.current_stream(device)
    side = _side_stream(main, 0)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        result = work()

    def join() -> Result:
        main.wait_stream(side)
        return result

    return join


@cache
def _side_stream(main: torch.cuda.Stream, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(main.device, priority=-1)
