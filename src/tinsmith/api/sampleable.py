"""Which checkpoints can be sampled on this server, for the listings that offer them."""

import functools

from tinsmith.api.call import Call
from tinsmith.engine import Engine
from tinsmith.errors import UserError
from tinsmith.store.errors import StoreError
from tinsmith.store.records import Checkpoint
from tinsmith.weights import peft


@functools.lru_cache(1)
def _sampleable(engine: Engine) -> dict[str, bool]:
    """What has been found out about the engine's checkpoints, by their ids."""
    return {}


async def is_sampleable(call: Call, checkpoint: Checkpoint) -> bool:
    """A checkpoint never changes, so each is looked into once."""
    known = _sampleable(call.engine)
    if checkpoint.id not in known:
        try:
            runtime = call.engine.bases.trained_on(checkpoint)
            await runtime.samplers.named_snapshot(call.owner, checkpoint.path)
            usable = True
            if checkpoint.kind == "external_weights":  # Neither an encrypted export nor a whole model can be loaded.
                usable = peft.CONFIG in await call.engine.checkpoints.files(call.owner, checkpoint.path)
        except StoreError:  # The store may be back for the next listing.
            return False
        except UserError:
            usable = False
        known[checkpoint.id] = usable
    return known[checkpoint.id]
