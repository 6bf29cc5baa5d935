"""Remembering the experts that each reply was sampled with, so that training on it can use the same ones.

In bfloat16, sampler and trainer round differently, which tips a router's near ties. Routes are replayed only while a
model still has the weights that sampled them. So a replay settles such ties, and never changes what is computed.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import xxhash

from tinsmith.protocol.images import Image, images_within
from tinsmith.protocol.sampling import SampleJob, SampleResult
from tinsmith.protocol.training import NO_ROUTE, ROUTES, Examples

MAX_BYTES = 1 << 30
"""Beyond this, the oldest routes are forgotten."""


class SampledRoutes:
    """The routes of recent replies, by model and by their tokens."""

    def __init__(self) -> None:
        self._models: dict[str, str] = {}
        """For each snapshot, the model that still has its weights."""
        self._routes: OrderedDict[tuple[str, Hashable], np.ndarray] = OrderedDict()
        self._nbytes = 0

    def add_snapshot(self, snapshot: str, model: str) -> None:
        self._models[snapshot] = model

    def drop_snapshot(self, snapshot: str) -> None:
        self._models.pop(snapshot, None)

    def forget(self, model: str) -> None:
        """The model's weights have changed, or it is gone."""
        self._models = {snapshot: owner for snapshot, owner in self._models.items() if owner != model}
        for key in [key for key in self._routes if key[0] == model]:
            self._remove(key)

    def take_from(self, job: SampleJob, result: SampleResult) -> SampleResult:
        """Keep the routes of a job's replies, and return the result without them."""
        model = None if job.snapshot is None else self._models.get(job.snapshot)
        completions = []
        for completion in result.completions:
            if model is not None and completion.routes is not None:
                # The last token is never an input, in the sampler or in a datum.
                tokens = np.concatenate([job.prompt, completion.tokens[:-1]])
                self._keep((model, _identify(tokens, job.images)), completion.routes)
            completions.append(replace(completion, routes=None))
        return replace(result, completions=completions)

    def add_to(self, model: str, examples: Examples) -> Examples:
        """The examples with the input `ROUTES`, if any of the datums is a prompt and reply that the model sampled."""
        if not self._routes:
            return examples
        routes = None
        for start, stop in zip(examples.offsets[:-1], examples.offsets[1:], strict=True):
            images = images_within(examples.images, start, stop)
            sampled = self._routes.get((model, _identify(examples.tokens[start:stop], images)))
            if sampled is None:
                continue
            if routes is None:
                routes = np.full((len(examples.tokens), sampled.shape[1]), NO_ROUTE, sampled.dtype)
            routes[start:stop] = sampled
        if routes is None:
            return examples
        return replace(examples, inputs={**examples.inputs, ROUTES: routes})

    def _keep(self, key: tuple[str, Hashable], routes: np.ndarray) -> None:
        if key in self._routes:
            self._remove(key)
        self._routes[key] = routes
        self._nbytes += routes.nbytes
        while self._nbytes > MAX_BYTES:
            self._remove(next(iter(self._routes)))

    def _remove(self, key: tuple[str, Hashable]) -> None:
        self._nbytes -= self._routes.pop(key).nbytes


def _identify(tokens: np.ndarray, images: Sequence[Image]) -> Hashable:
    digest = xxhash.xxh3_128_digest(tokens.astype(np.int32).tobytes())
    return digest, *((image.start, image.sha256) for image in images)
