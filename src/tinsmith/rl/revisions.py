"""Keeping a run on the commits of the hub models that it began with."""

from collections.abc import Mapping
from typing import Any

from tinsmith.weights.base_model import fetch_model, is_folder


class Revisions:
    """Turns each model's revision into a commit, once for the whole run, however often that is resumed.

    `commits` goes into the `identity` of the run's state, and comes back from there as `stored`.
    """

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._stored = stored
        self.commits: dict[str, str] = {}

    def resolve(self, model: str, revision: str | None) -> str | None:
        """`None` for a folder."""
        key = f"commit of {model}@{revision or 'main'}"
        if key in self.commits:
            return self.commits[key]
        folder = fetch_model(model, weights=False, revision=self._stored.get(key, revision))
        if is_folder(model):
            return None
        self.commits[key] = folder.name
        return folder.name
