"""The frozen vision tower, which turns a picture into an embedding for each of its tokens. It is transformers' own."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tinsmith.devices.device import require_room
from tinsmith.devices.tensors import as_tensor
from tinsmith.errors import UserError
from tinsmith.families.config import read_json
from tinsmith.families.vision import VisionConfig, read_image_processor
from tinsmith.kernels import upload
from tinsmith.models.decoder import ImageEmbeddings
from tinsmith.protocol.images import Image, decode_picture, open_picture
from tinsmith.weights.base_model import map_tower_weights

log = logging.getLogger(__name__)

CACHE_BYTES = 256 << 20
"""For the embeddings of recent pictures, which a later prefill chunk, turn or training pass needs again."""


class VisionTower:
    """One rank's whole copy of the tower, for its trainer and its sampler, and for every tenant.

    Until the first image comes it holds only settings and memory maps, so that it does not read the folder again.
    Each picture goes through it alone, so its embeddings do not depend on what else is in a batch.
    """

    def __init__(self, folder: Path, vision: VisionConfig, device: torch.device, dtype: torch.dtype) -> None:
        self._vision = vision
        self._device = device
        self._dtype = dtype
        self._config = read_json(folder / "config.json")["vision_config"]
        self._processor_config = read_image_processor(folder)
        self._stored = map_tower_weights(folder)
        self._model: Any = None
        self._processor: Any = None
        self._cache: OrderedDict[str, torch.Tensor] = OrderedDict()
        """By SHA-256, the one that was used longest ago first."""
        self._freed_cache_bytes: Callable[[], int] = lambda: 0

    def leave_room_for(self, freed_cache_bytes: Callable[[], int]) -> None:
        """A sampler's cache that is freed for now will be made again, so its memory is not the tower's to take."""
        self._freed_cache_bytes = freed_cache_bytes

    def prepare(self, images: Sequence[Image]) -> None:
        """Get ready to `embed` these images, or refuse them. All ranks make the first call together."""
        for image in images:
            if self._vision.grid(*open_picture(image.content).size) != (image.rows, image.columns):
                raise UserError("The model's image processor has changed its sizes since this request was accepted.")
        if self._model is None:
            self._load()

    @torch.no_grad()
    def embed(self, runs: Iterable[tuple[Sequence[Image], int]]) -> ImageEmbeddings:
        """For a batch, given as consecutive runs of rows: the images in each, and its length. A run may cut one."""
        rows = []
        parts = []
        first_row = 0
        for images, length in runs:
            for image in images:
                start = max(image.start, 0)
                stop = min(image.stop, length)
                rows.append(first_row + np.arange(start, stop))
                parts.append(self._embeddings_of(image)[start - image.start : stop - image.start])
            first_row += length
        return ImageEmbeddings(upload(np.concatenate(rows), self._device), torch.cat(parts))

    def _embeddings_of(self, image: Image) -> torch.Tensor:
        if image.sha256 in self._cache:
            self._cache.move_to_end(image.sha256)
            return self._cache[image.sha256]
        inputs = self._processor(images=[decode_picture(image.content)], return_tensors="pt")
        patches = inputs["pixel_values"].to(self._device, self._dtype)
        embeddings = self._model(patches, grid_thw=inputs["image_grid_thw"].to(self._device)).pooler_output
        assert len(embeddings) == image.rows * image.columns
        cached_bytes = sum(each.nbytes for each in self._cache.values())
        while self._cache and cached_bytes + embeddings.nbytes > CACHE_BYTES:
            _, oldest = self._cache.popitem(last=False)
            cached_bytes -= oldest.nbytes
        self._cache[image.sha256] = embeddings
        return embeddings

    def _load(self) -> None:
        if not self._stored:
            raise UserError("The base model's weights lack its vision tower, so it takes no images.")
        nbytes = sum(tensor.size for tensor in self._stored.values()) * self._dtype.itemsize + CACHE_BYTES
        remedy = "delete some models or sampler weights"
        require_room(nbytes, self._device, "The vision tower", remedy, promised=self._freed_cache_bytes())
        try:
            model, self._processor = self._build()
        except (ImportError, RuntimeError, TypeError, ValueError) as error:
            log.exception("The vision tower cannot be loaded.")
            raise UserError(f"transformers cannot load the base model's vision tower: {error!s:.200}") from None
        self._model = model.to(self._device).requires_grad_(False)
        self._stored = {}
        log.info("Loaded the vision tower.")

    def _build(self) -> tuple[Any, Any]:
        """The model in host memory, and its image processor."""
        # These imports take seconds.
        from transformers import Qwen2VLImageProcessorPil, Qwen3_5VisionModel
        from transformers.models.qwen3_5.configuration_qwen3_5 import Qwen3_5VisionConfig
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        loaded: Any = Qwen3_5VisionModel.from_pretrained(
            None,
            config=Qwen3_5VisionConfig.from_dict(self._config),
            state_dict={name: as_tensor(tensor) for name, tensor in self._stored.items()},
            dtype=self._dtype,
            output_loading_info=True,
        )
        model, report = loaded
        if report["missing_keys"]:  # transformers would draw it at random.
            raise UserError(f"The base model's vision tower lacks the tensor {min(report['missing_keys'])}.")
        return model, Qwen2VLImageProcessorPil.from_dict(self._processor_config)
