"""Finding a base model, on disk or on the Hugging Face hub, and reading its tensors one at a time."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.families.config import read_json
from tinsmith.families.tensors import EMBEDDING, UNEMBEDDING, Shape
from tinsmith.weights.megatron import ConvertedWeights, is_converted

DTYPES = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": np.dtype(ml_dtypes.bfloat16)}
SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
WEIGHT_FILES = "model*.safetensors"
INDEX = "model.safetensors.index.json"
COMPARED_ROWS = 4096


def fetch_model(name: str, *, weights: bool = True) -> Path:
    """The folder of a model. Its architecture is checked before any weights are downloaded."""
    if Path(name).expanduser().is_dir():
        folder = Path(name).expanduser().resolve()
        read_description(folder)
        return folder
    read_description(_download(name, ["config.json"]))
    return _download(name, [*SMALL_FILES, WEIGHT_FILES] if weights else SMALL_FILES)


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download, utils

    try:
        with contextlib.ExitStack() as stack:
            if WEIGHT_FILES not in patterns and not utils.are_progress_bars_disabled():
                utils.disable_progress_bars()  # It is a context manager only from version 2 on.
                stack.callback(utils.enable_progress_bars)
            return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated: accept its terms on huggingface.co, then set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(f"{name} is neither a folder nor a model on the Hugging Face hub.") from None
    except Exception as error:  # The hub's HTTP client and its Xet downloader raise nothing narrower in common.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is not a folder, and fetching it from the Hugging Face hub failed: {reason}") from None


def map_safetensors(path: Path) -> dict[str, np.ndarray]:
    """The floating-point tensors of a file as memory maps, so that slicing one reads only that slice."""
    try:
        content = np.memmap(path, mode="c").view(np.ndarray)
        start = 8 + int.from_bytes(content[:8].tobytes(), "little")
        header = json.loads(content[8:start].tobytes())
        data = content[start:]
        tensors = {}
        for name, entry in header.items():
            if name != "__metadata__" and entry["dtype"] in DTYPES:
                first, end = entry["data_offsets"]
                tensors[name] = data[first:end].view(DTYPES[entry["dtype"]]).reshape(entry["shape"])
        return tensors
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} is not a readable safetensors file: {error}") from None


def map_weights(folder: Path, shapes: Mapping[str, Shape]) -> Mapping[str, np.ndarray]:
    """The named tensors of a Hugging Face folder, sharded or not, as memory maps in their stored type."""
    if is_converted(folder):
        return ConvertedWeights(folder, shapes)
    stored = {name: tensor for file in _weight_files(folder) for name, tensor in map_safetensors(file).items()}
    for name, shape in shapes.items():
        if name not in stored:
            raise UserError(f"The weights in {folder} lack the tensor {name}.")
        if stored[name].shape != shape:
            raise UserError(f"{name} in {folder} has the shape {stored[name].shape}, but config.json implies {shape}.")
    if EMBEDDING in shapes and UNEMBEDDING in stored and read_description(folder).tied_embeddings:
        _require_tied(folder, stored[EMBEDDING], stored[UNEMBEDDING])
    return {name: stored[name] for name in shapes}


def _weight_files(folder: Path) -> list[Path]:
    if not (folder / INDEX).exists():
        return [folder / "model.safetensors"]
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict):
        raise UserError(f"{folder / INDEX} lacks its weight_map.")
    return sorted({folder / str(file) for file in files.values()})


def _require_tied(folder: Path, embedding: np.ndarray, unembedding: np.ndarray) -> None:
    """transformers unties two that differ, so passing over the second would compute another model than it does."""
    blocks = (slice(start, start + COMPARED_ROWS) for start in range(0, len(embedding), COMPARED_ROWS))
    if not all(np.array_equal(embedding[rows], unembedding[rows]) for rows in blocks):
        raise UserError(
            f"{UNEMBEDDING} in {folder} differs from the embedding; set tie_word_embeddings to false in config.json."
        )
