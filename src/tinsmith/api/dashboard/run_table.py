"""Searching and sorting the table of runs."""

import math
from collections.abc import Iterable
from typing import Any

from tinsmith.errors import UserError
from tinsmith.protocol.wire.bodies import brief
from tinsmith.store.run_overviews import RunOverview

FIELDS = ("name", "base_model", "lora_rank", "created", "status", "step", "tokens", "last_step")


def has_words(texts: Iterable[str], search: str) -> bool:
    """Whether each word of a search is found in one of the texts, in any case."""
    whole = "\n".join(texts).casefold()
    return all(word in whole for word in search.casefold().split())


def search_runs(runs: list[RunOverview], search: str) -> list[RunOverview]:
    if not search:
        return runs
    return [run for run in runs if has_words(_texts(run), search)]


def _texts(run: RunOverview) -> list[str]:
    entries = [f"{key}={value}" for key, value in run.metadata.items()]
    return [run.name, run.id, run.base_model, *run.tags, *entries]


def sort_runs(runs: list[RunOverview], column: str, descending: bool) -> list[RunOverview]:
    """By one of `FIELDS`, `figure:NAME` or `metadata:KEY`. Runs without a value come last in either direction."""
    if column not in FIELDS and not column.startswith(("figure:", "metadata:")):
        raise UserError(f"Runs cannot be sorted by {brief(column)}; use figure:NAME, metadata:KEY or one of {FIELDS}.")
    keys = {run.id: _sort_key(run, column) for run in runs}
    with_value = [run for run in runs if keys[run.id] is not None]
    without = [run for run in runs if keys[run.id] is None]
    return sorted(with_value, key=lambda run: keys[run.id], reverse=descending) + without


def _sort_key(run: RunOverview, column: str) -> Any:
    kind, _, name = column.partition(":")
    if kind == "figure":
        return run.latest.get(name)
    if kind == "metadata":
        return _numbers_first(run.metadata.get(name))
    if column == "name":
        return run.name.casefold()
    return getattr(run, column)


def _numbers_first(text: str | None) -> tuple[float, str] | None:
    """Metadata is text, but a learning rate of 3e-5 belongs before one of 1e-4."""
    if text is None:
        return None
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if math.isnan(number):
        return math.inf, text.casefold()
    return number, ""
