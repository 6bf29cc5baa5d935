"""Finding a base model, on disk or on the Hugging Face hub, and reading its tensors one at a time."""

import contextlib
import json
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.families.config import read_json
from tinsmith.families.description import ModelDescription
from tinsmith.families.tensors import EMBEDDING, UNEMBEDDING, Shape, TensorSpec
from tinsmith.weights.experts import SEPARATE_FAMILY, StoredTensor, stack_experts, stored_expert_names
from tinsmith.weights.megatron import BESIDE_DECODER_FILE, ConvertedWeights, is_converted
from tinsmith.weights.packing import PackedMatrix
from tinsmith.weights.quantized import PACKED_DTYPES, join_scales, require_packed, rounded, separate_packed_experts
from tinsmith.weights.random_model import is_random, random_model, random_tensors, tiny_random_model

DTYPES = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": np.dtype(ml_dtypes.bfloat16)}
SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
WEIGHT_FILES = "model*.safetensors"
INDEX = "model.safetensors.index.json"
COMPARED_ROWS = 4096
DECODER = "model."
NESTED_DECODER = "model.language_model."
TOWER = "model.visual."
BESIDE_DECODER = (TOWER, "mtp.")
"""How the names of the tower's tensors begin, and those of the head that predicts several tokens."""
Check = Callable[[ModelDescription], None]
"""Raises `UserError` to refuse a model."""


def is_folder(name: str) -> bool:
    """Any other name is that of a hub model."""
    return Path(name).expanduser().is_dir()


def fetch_model(name: str, *, weights: bool = True, revision: str | None = None, check: Check = lambda _: None) -> Path:
    """The folder of a model. Its architecture is read, and given to `check`, before any weights are downloaded.

    `revision` is a branch, tag or commit of a hub model.
    """
    if is_folder(name):
        if revision:
            raise UserError(f"{name} is a folder, and only a hub model has a revision; leave out {revision}.")
        folder = Path(name).expanduser().resolve()
        check(read_description(folder))
        return folder
    from huggingface_hub import hf_hub_download, snapshot_download

    with _fetching(name, revision, show_progress=False):
        snapshot = Path(hf_hub_download(name, "config.json", revision=revision)).parent
    check(read_description(snapshot))
    patterns = [*SMALL_FILES, WEIGHT_FILES] if weights else SMALL_FILES
    commit = snapshot.name  # A branch may have moved meanwhile.
    with _fetching(name, commit, show_progress=weights):
        return Path(snapshot_download(name, revision=commit, allow_patterns=patterns, ignore_patterns=["*/*"]))


def fetch_served_model(
    name: str, revision: str | None, random_weights: bool, tiny_layers: int | None = None, check: Check = lambda _: None
) -> Path:
    """The folder that a server reads. With `random_weights`, no weights are needed or downloaded."""
    if not random_weights:
        return fetch_model(name, revision=revision, check=check)
    source = fetch_model(name, weights=False, revision=revision)
    if is_converted(source):
        raise UserError(f"{name} is a Megatron checkpoint; give --random-weights the Hugging Face model.")
    folder = tiny_random_model(source, tiny_layers) if tiny_layers else random_model(source, SMALL_FILES)
    check(read_description(folder))
    return folder


def cached_commit(name: str) -> str | None:
    """What `main` was when a hub model was last fetched on this machine."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json")
    return Path(config).parent.name if isinstance(config, str) else None


@contextlib.contextmanager
def _fetching(name: str, revision: str | None, show_progress: bool) -> Iterator[None]:
    """What the hub's client raises within the block becomes a sentence."""
    from huggingface_hub import errors, utils

    try:
        with contextlib.ExitStack() as stack:
            if not show_progress and not utils.are_progress_bars_disabled():
                utils.disable_progress_bars()  # It is a context manager only from version 2 on.
                stack.callback(utils.enable_progress_bars)
            yield
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated: accept its terms on huggingface.co, then set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{name} has no revision {revision} on the Hugging Face hub.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(f"{name} is neither a folder nor a model on the Hugging Face hub.") from None
    except Exception as error:  # The hub's HTTP client and its Xet downloader raise nothing narrower in common.
        reason = str(error).strip().partition("\n")[0]
        what = f"its revision {revision}" if revision else "it"
        message = f"{name} is not a folder, and fetching {what} from the Hugging Face hub failed: {reason}"
        raise UserError(message) from None


def map_safetensors(path: Path, dtypes: Mapping[str, np.dtype] = DTYPES) -> dict[str, np.ndarray]:
    """A file's tensors of these types as memory maps, so that slicing one reads only that slice."""
    with _reading_safetensors(path) as (header, data):
        tensors = {}
        for name, entry in header.items():
            if name != "__metadata__" and entry["dtype"] in dtypes:
                first, end = entry["data_offsets"]
                tensors[name] = data[first:end].view(dtypes[entry["dtype"]]).reshape(entry["shape"])
        return tensors


def require_known_dtypes(
    path: Path, names: Container[str] | None = None, dtypes: Mapping[str, np.dtype] = DTYPES
) -> None:
    """Refuse a file of which `map_safetensors` would leave out a tensor: any, or one of `names`."""
    with _reading_safetensors(path) as (header, _):
        header.pop("__metadata__", None)
        for name, entry in header.items():
            is_needed = names is None or name in names
            if is_needed and entry["dtype"] not in dtypes:
                raise UserError(
                    f"The tensor {name:.200} in {path.name} has the type {entry['dtype']!s:.20}; "
                    f"Tinsmith reads only {', '.join(dtypes)}."
                )


def read_metadata(path: Path) -> dict[str, str]:
    """The free text in a safetensors file's header."""
    with _reading_safetensors(path) as (header, _):
        return dict(header.get("__metadata__") or {})


@contextlib.contextmanager
def _reading_safetensors(path: Path) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    """A file's header, and the bytes after it. What a malformed file raises within the block becomes a sentence."""
    try:
        content = np.memmap(path, mode="c").view(np.ndarray)
        start = 8 + int.from_bytes(content[:8].tobytes(), "little")
        yield json.loads(content[8:start].tobytes()), content[start:]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} is not a readable safetensors file: {error}") from None


def map_weights(folder: Path, shapes: Mapping[str, Shape]) -> Mapping[str, Any]:
    """The named tensors of a Hugging Face folder, sharded or not, each as a `StoredTensor` in its stored type."""
    if is_converted(folder):
        return ConvertedWeights(folder, shapes)
    if is_random(folder):
        drawn = random_tensors(folder)
        arch = read_description(folder)
        return {name: rounded(arch, name, drawn[name]) for name in shapes}
    stored = map_stored_weights(folder, shapes)
    if EMBEDDING in shapes and UNEMBEDDING in stored and read_description(folder).tied_embeddings:
        _require_tied(folder, stored[EMBEDDING], stored[UNEMBEDDING])
    return {name: stored[name] for name in shapes}


def map_stored_weights(folder: Path, shapes: Mapping[str, Shape]) -> dict[str, StoredTensor]:
    """All the tensors of a Hugging Face folder, which must include `shapes`. Only the files' headers are read.

    They go by the names of the tensor table, and so the table's sections and stacks of experts are there too.
    """
    arch = read_description(folder)
    wanted = {*shapes, *arch.sections, *stored_expert_names(arch), UNEMBEDDING}
    wanted |= {nested_name(name) for name in wanted}
    in_files = {table_name(name): tensor for name, tensor in _map_files(folder, arch, wanted).items()}
    in_files |= separate_packed_experts(arch, in_files, str(folder))
    stored = in_files | stack_experts(arch, in_files, str(folder))
    for name, parts in arch.sections.items():
        if name not in stored:
            raise UserError(f"The weights in {folder} lack the tensor {name}.")
        stored |= _cut_into_sections(folder, name, in_files[name], parts)
    for name, shape in shapes.items():
        if name not in stored:
            raise UserError(f"The weights in {folder} lack the tensor {name}.")
        if stored[name].shape != shape:
            raise UserError(f"{name} in {folder} has the shape {stored[name].shape}, but config.json implies {shape}.")
        if name in arch.packed_tensors:
            require_packed(name, stored[name], str(folder))
    return stored


def _map_files(folder: Path, arch: ModelDescription, wanted: Container[str]) -> dict[str, Any]:
    """The tensors of all the files, under their own names. A packed one reads as its unpacked values."""
    dtypes = DTYPES | PACKED_DTYPES if arch.quantization else DTYPES
    tensors: dict[str, np.ndarray] = {}
    for file in _weight_files(folder):
        require_known_dtypes(file, wanted, dtypes)
        tensors |= map_safetensors(file, dtypes)
    if arch.quantization is None:
        return tensors
    return join_scales(tensors, arch.quantization, str(folder))


def has_separate_experts(folder: Path) -> bool:
    """Whether a model's files have a tensor for each expert. With no files, as its family is published."""
    if is_converted(folder):
        return ConvertedWeights(folder).separate_experts
    if (folder / INDEX).exists():
        names = list(read_json(folder / INDEX).get("weight_map") or ())
    elif (folder / "model.safetensors").exists():
        names = list(map_safetensors(folder / "model.safetensors"))
    else:
        return read_description(folder).family == SEPARATE_FAMILY
    return any(name.startswith(DECODER) and ".experts.0." in name for name in names)


def map_beside_decoder(folder: Path) -> dict[str, Any]:
    """The tensors of a model that are not its decoder's, each as a `StoredTensor`."""
    stored = _map_files(folder, read_description(folder), wanted=())
    return {name: tensor for name, tensor in stored.items() if name.startswith(BESIDE_DECODER)}


def map_tower_weights(folder: Path) -> dict[str, np.ndarray]:
    """The vision tower's tensors as memory maps, under their names within it."""
    stored = map_beside_decoder(folder)
    return {name.removeprefix(TOWER): np.asarray(stored[name]) for name in stored if name.startswith(TOWER)}


def table_name(name: str) -> str:
    """A stored tensor's name in the tensor table. A model with a vision tower nests its decoder one level deeper."""
    if name.startswith(NESTED_DECODER):
        return DECODER + name.removeprefix(NESTED_DECODER)
    return name


def nested_name(name: str) -> str:
    """The way back: the name that a tensor of the table has in a model with a vision tower."""
    if name.startswith(DECODER):
        return NESTED_DECODER + name.removeprefix(DECODER)
    return name


def _cut_into_sections(
    folder: Path, name: str, whole: np.ndarray | PackedMatrix, sections: Sequence[TensorSpec]
) -> dict[str, StoredTensor]:
    heights = [section.shape[0] for section in sections]
    shape = (sum(heights), *sections[0].shape[1:])
    if whole.shape != shape:
        raise UserError(f"{name} in {folder} has the shape {whole.shape}, but config.json implies {shape}.")
    narrow = whole.narrow if isinstance(whole, PackedMatrix) else whole.__getitem__
    bounds = pairwise(accumulate(heights, initial=0))
    return {section.name: narrow(slice(*rows)) for section, rows in zip(sections, bounds, strict=True)}


def _weight_files(folder: Path) -> list[Path]:
    """Of a converted model, only what lies beside the decoder is in such a file."""
    if is_converted(folder):
        return list(folder.glob(BESIDE_DECODER_FILE))
    if not (folder / INDEX).exists():
        if not (folder / "model.safetensors").exists():
            raise UserError(_why_no_weights(folder))
        return [folder / "model.safetensors"]
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict):
        raise UserError(f"{folder / INDEX} lacks its weight_map.")
    return sorted({folder / str(file) for file in files.values()})


def _why_no_weights(folder: Path) -> str:
    conversion = "load the model in transformers, and write it to a new folder with save_pretrained"
    if any(folder.glob("pytorch_model*.bin*")):  # Of a hub model, only the index of such files is fetched.
        return (
            f"The weights in {folder} are in pytorch_model.bin files, which are pickles, and Tinsmith reads only "
            f"safetensors. To convert them, {conversion}."
        )
    return f"{folder} has no model.safetensors. If the model comes as .bin files, {conversion}."


def _require_tied(folder: Path, embedding: StoredTensor, unembedding: StoredTensor) -> None:
    """transformers unties two that differ, so passing over the second would compute another model than it does."""
    blocks = (slice(start, start + COMPARED_ROWS) for start in range(0, len(embedding), COMPARED_ROWS))
    if not all(np.array_equal(embedding[rows], unembedding[rows]) for rows in blocks):
        raise UserError(
            f"{UNEMBEDDING} in {folder} differs from the embedding; set tie_word_embeddings to false in config.json."
        )
