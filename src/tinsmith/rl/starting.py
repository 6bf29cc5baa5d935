"""The weights that a run starts from: another run's result, a `tinker://` path or a PEFT adapter."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from tinsmith.errors import UserError
from tinsmith.rl.config.shared import RunConfig
from tinsmith.rl.results import fetched_result, find_result, is_run_folder
from tinsmith.rl.servers import Connection
from tinsmith.uploading import describe_adapter, upload_adapter, upload_notes
from tinsmith.weights import peft
from tinsmith.weights.checkpoint import MANIFEST, read_manifest
from tinsmith.weights.merge import merge

TINKER = "tinker://"
START_FOLDER = "start_model"
"""Within the output folder: the whole model that the run started from, if it did."""


def check_start(config: RunConfig) -> None:
    """Refuse what can be seen to be wrong before a model loads."""
    source = config.start_from
    if source is None:
        return
    if source.startswith(TINKER):
        if not config.server.url:
            raise UserError(
                f"A server that is started for this run does not have {source}; "
                "give that of the server that has it as server.url, or its run's output_dir as start_from."
            )
    elif is_run_folder(Path(source)):
        if find_result(Path(source)).output_dir.resolve() == config.output_dir.resolve():
            raise UserError("start_from must be another run than this one; choose another output_dir.")
    else:
        _require_adapter(Path(source))


def write_whole_start(config: RunConfig) -> None:
    """If the run starts from one that trained all the weights, write that model to `START_FOLDER`.

    A server takes only adapters as uploads, so the run's own is started on that folder instead.
    """
    folder = config.output_dir / START_FOLDER
    shutil.rmtree(folder, ignore_errors=True)  # An earlier attempt may have started from another.
    assert config.start_from
    if config.server.url or not is_run_folder(Path(config.start_from)):
        return
    with fetched_result(find_result(Path(config.start_from))) as files:
        if _is_adapter(files):
            return
        if (files / MANIFEST).exists():
            merge(files, folder, config.model, revision=config.revision)
        else:
            shutil.move(files, folder)


def bring_weights(source: str, server: Connection, model: str, notify: Callable[[str], object] = print) -> str:
    """The `tinker://` path, on this server, of a run's output folder, a PEFT adapter's folder or such a path."""
    if source.startswith(TINKER):
        return source
    folder = Path(source)
    if not is_run_folder(folder):
        _require_adapter(folder)
        for note in upload_notes(folder):
            notify(note)
        return upload_adapter(server.rest, model, folder)
    result = find_result(folder)
    assert server.http
    if result.url and result.url.rstrip("/") == str(server.http.base_url).rstrip("/"):
        return result.path
    with fetched_result(result) as files, tempfile.TemporaryDirectory(prefix="tinsmith-") as scratch:
        if not _is_adapter(files):
            raise UserError(
                f"{source} has trained all the weights, and a running server takes only adapters; "
                "write it out with `tinsmith merge`, and use that folder as the model."
            )
        adapter = files
        if (files / MANIFEST).exists():
            adapter = Path(scratch, "adapter")
            peft.export_adapter(files, adapter)
        return upload_adapter(server.rest, model, adapter)


def keep_start(config: RunConfig, server: Connection, notify: Callable[[str], object]) -> str:
    """The path of the run's own copy of `start_from`. The run that it came from may delete the original."""
    assert config.start_from
    path = bring_weights(config.start_from, server, config.model, notify)
    info = server.rest.get_weights_info_by_tinker_path(path).result()
    rank = info.lora_rank or 0
    if "lora_rank" in config.actor.model_fields_set and config.actor.lora_rank != rank:
        raise UserError(
            f"actor.lora_rank is {config.actor.lora_rank}, but the run goes on with start_from's rank of {rank}; "
            "remove the key, or write start_from out with `tinsmith merge` and use that folder as the model."
        )
    if "/external_weights/" in path and not config.start_from.startswith(TINKER):
        return path  # It was uploaded for this run.
    return server.rest.copy_weights(path, destination_project_id="tinsmith-train").result()


def _is_adapter(files: Path) -> bool:
    if (files / MANIFEST).exists():
        return read_manifest(files).spec.is_lora
    return (files / peft.CONFIG).exists()


def _require_adapter(folder: Path) -> None:
    if (folder / peft.CONFIG).exists():
        describe_adapter(folder)
    elif (folder / "config.json").exists():
        raise UserError(f"{folder} is a whole Hugging Face model; give it as the model.")
    else:
        raise UserError(f"{folder} is not a run's output folder, a PEFT adapter's folder or a tinker:// path.")
