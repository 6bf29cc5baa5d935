"""The bodies and queries of the dashboard's routes, with their limits. `docs/dashboard.md` lists these."""

import math
from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import AwareDatetime, ConfigDict, Field

from tinsmith.errors import UserError
from tinsmith.protocol.wire.fields import Request, Text
from tinsmith.store.runs import LOGGED_METRICS

LAST_STEP = 10**9
ROLLOUTS = 64
"""In one request."""
ROLLOUT_BYTES = 2**18
LOG_BYTES = 4 * 2**20
TAGS = 32
PRINTABLE = r"^[^\x00-\x1f\x7f]*$"

Step = Annotated[int, Field(ge=0, le=LAST_STEP)]
Label = Annotated[str, Field(min_length=1, max_length=200, pattern=PRINTABLE)]
"""A tag, or the name of a metric."""


def _as_json(rollout: dict[str, Any]) -> str:
    content = pydantic_core.to_json(rollout, inf_nan_mode="null")
    if len(content) > ROLLOUT_BYTES:
        raise UserError(f"A rollout may take {ROLLOUT_BYTES:,} bytes as JSON, and one of these takes {len(content):,}.")
    return content.decode()


class Log(Request):
    """What a script adds to its run. A metric of `null` stands for a value that is not finite."""

    model_config = ConfigDict(extra="forbid")

    step: Step | None = None
    metrics: dict[Label, float | None] = Field(default_factory=dict, max_length=LOGGED_METRICS)
    rollouts: list[dict[str, Any]] = Field(default_factory=list, max_length=ROLLOUTS)

    def rollouts_as_json(self) -> list[str]:
        return [_as_json(rollout) for rollout in self.rollouts]


class EditRun(Request):
    """What is left out stays as it is. An empty name brings back the one that the script gave."""

    model_config = ConfigDict(extra="forbid")

    name: Annotated[str, Field(max_length=1024, pattern=PRINTABLE)] | None = None
    tags: Annotated[list[Label], Field(max_length=TAGS)] | None = None
    hidden: bool | None = None


class Listing(Request):
    """A page of a table. With `until`, what was made later is only counted, so that it moves no row."""

    search: Annotated[Text, Field(max_length=200)] = ""
    limit: int = Field(50, ge=1, le=1000)
    offset: int = Field(0, ge=0, lt=2**31)
    until: AwareDatetime | None = None


class ListRuns(Listing):
    base_model: Text | None = None
    hidden: bool = False
    """Whether hidden runs are listed too."""
    sort: Text = "created"
    descending: bool = True


class ListCheckpoints(Listing):
    run_id: Text | None = None
    sampleable: bool = False
    """Whether only those that this server can sample are listed."""


class OfCurve(Request):
    name: Text = "loss"
    x: Literal["step", "tokens", "time"] = "step"
    start: float = -math.inf
    stop: float = math.inf
    buckets: int = Field(400, ge=1, le=2000)
    window: int = Field(1, ge=1, le=1000)


class OfRollouts(Request):
    step: Step | None = None
