"""Sending a run's metrics and sample rollouts to its server, for the dashboard."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import httpx
from rich.console import Console

ROLLOUTS_PER_REQUEST = 8


class DashboardLog:
    """Logs to a training run on the server, at the run's latest optimiser step.

    The output folder has all of it anyway, so a server that does not take it never stops the training.
    """

    def __init__(self, http: httpx.Client, run_id: str, console: Console) -> None:
        self._http = http
        self._route = f"/api/v1/training_runs/{run_id}/log"
        self._console = console
        self._has_route = True
        self._warned = False

    def metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """`step` is the trainer's own, which may hold several optimiser steps."""
        numbers = {name: float(value) for name, value in metrics.items()}
        self._send({"metrics": numbers | {"trainer_step": step}})

    def rollouts(self, rollouts: Sequence[Mapping[str, Any]]) -> None:
        for start in range(0, len(rollouts), ROLLOUTS_PER_REQUEST):
            self._send({"rollouts": rollouts[start : start + ROLLOUTS_PER_REQUEST]})

    def _send(self, body: Mapping[str, Any]) -> None:
        if not self._has_route:
            return
        content = json.dumps(body, default=str)
        try:
            response = self._http.post(self._route, content=content)
        except httpx.HTTPError as error:
            self._warn(f"The dashboard lacks some of this run's metrics or rollouts: {error!r}")
            return
        if response.status_code in (404, 405):
            self._has_route = False
            self._warn("This server is too old to take metrics and rollouts, so its dashboard will not show them.")
        elif response.is_error:
            self._warn(f"The dashboard lacks some of this run's metrics or rollouts: {response.text[:300]}")

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._console.print(message, markup=False)
        self._warned = True
