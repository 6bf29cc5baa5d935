"""What the dashboard knows of weights: the base models that are served, and the checkpoints of runs."""

import asyncio
import functools
from pathlib import Path

from fastapi import APIRouter, Response

from tinsmith.api.call import PREFIX, Call, Caller, reply
from tinsmith.api.dashboard import requests
from tinsmith.api.routes.checkpoints import describe_checkpoint
from tinsmith.api.sampleable import is_sampleable
from tinsmith.errors import UserError
from tinsmith.store.records import Checkpoint
from tinsmith.store.run_overviews import CheckpointListing
from tinsmith.weights.tokenizer import Tokenizer

router = APIRouter(prefix=f"{PREFIX}/dashboard")


@router.get("/models")
async def list_models(call: Caller) -> Response:
    """`prompt` is how the playground can talk to a model: "chat", "text", or not at all."""
    models = []
    for runtime in call.engine.bases:
        prompt = None
        if not runtime.arch.classifier:
            prompt = await asyncio.to_thread(_prompt_form, runtime.folder)
        models.append({"name": runtime.name, "prompt": prompt})
    return reply({"models": models})


@functools.cache
def _prompt_form(folder: Path) -> str | None:
    try:
        tokenizer = Tokenizer(folder)
    except UserError:  # The model takes token ids only.
        return None
    return "chat" if tokenizer.has_template else "text"


@router.get("/checkpoints")
async def find_checkpoints(call: Caller) -> Response:
    query = call.query(requests.ListCheckpoints)

    async def page(offset: int) -> tuple[CheckpointListing, list[dict[str, object]]]:
        words = query.search.split()
        found = await call.engine.runs.checkpoints(call.owner, query.run_id, words, query.until, query.limit, offset)
        return found, [await _describe(call, one, found.run_names[one.run_id]) for one in found.checkpoints]

    listing, rows = await page(query.offset)
    if query.sampleable:
        rows = [row for row in rows if row["sampled_on"]]
        for offset in range(query.offset + query.limit, listing.total, query.limit):
            if len(rows) >= query.limit:
                break
            _, further = await page(offset)
            rows += [row for row in further if row["sampled_on"]]
    about = {"total": listing.total, "newer": listing.newer, "until": listing.until}
    return reply({"checkpoints": rows[: query.limit], **about})


async def _describe(call: Call, checkpoint: Checkpoint, run_name: str) -> dict[str, object]:
    sampled_on = None
    if await is_sampleable(call, checkpoint):
        sampled_on = call.engine.bases.trained_on(checkpoint).name
    return describe_checkpoint(checkpoint) | {
        "name": checkpoint.name,
        "step": checkpoint.step,
        "run_id": checkpoint.run_id,
        "run_name": run_name,
        "sampled_on": sampled_on,
    }
