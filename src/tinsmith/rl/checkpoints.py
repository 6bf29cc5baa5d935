"""The checkpoints of a run. The server keeps weights and optimisers; a folder here names them and holds the rest."""

import contextlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import tinker

from tinsmith.errors import UserError
from tinsmith.rl.config.shared import RunConfig
from tinsmith.weights import peft
from tinsmith.weights.disk import sync
from tinsmith.weights.merge import merge

VERSION = 2
"""Of `state.json`, whose keys are in `_encode_state` and `read_state`."""
STATE = "state.json"
UNCOMMITTED_TTL_SECONDS = 24 * 3600
"""What an interrupted run leaves on the server, and no state names, goes away by itself."""


@dataclass(frozen=True)
class State:
    """All that a run needs to go on after a step, beside the weights and optimisers on the server."""

    run_id: str
    identity: dict[str, Any]
    """The settings that must not change when the run is resumed."""
    kl_coefficient: float
    step: int = 0
    models: dict[str, str] = field(default_factory=dict)
    """The server's path for each role."""
    rollouts: dict[str, Any] | None = None
    """Those of the next step, if they were sampled ahead, from weights that no longer exist."""
    start: str | None = None
    """The server's path of the weights that the run began with, and that are its reference. `None` is the base."""


class Checkpoints:
    """Saves, finds and deletes the checkpoints in a run's output folder.

    Saving takes two calls, `save` and `commit`. A checkpoint counts once its `state.json` exists, so a run may be
    killed at any moment.
    """

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._root = config.output_dir / "checkpoints"

    def latest(self, identity: Mapping[str, Any]) -> State | None:
        """The state to resume from. One from a different run is refused."""
        folders = committed_folders(self._config.output_dir)
        if not folders:
            return None
        state = read_state(folders[-1])
        for key, value in identity.items():
            if state.identity.get(key) != value:
                raise UserError(
                    f"{self._config.output_dir} holds a run whose {key} is {state.identity.get(key)}, not {value}; "
                    "choose another output_dir, or delete that one."
                )
        return state

    def save(self, step: int, models: Mapping[str, tinker.TrainingClient], rest: tinker.RestClient) -> dict[str, str]:
        """Save the models on the server, and return the path for each role. They expire unless `commit` follows."""
        shutil.rmtree(self._folder(step), ignore_errors=True)  # An interrupted attempt may have left half an export.
        saves = {role: client.save_state(f"step-{step}", UNCOMMITTED_TTL_SECONDS) for role, client in models.items()}
        paths = {role: saved.result().path for role, saved in saves.items()}
        if self._config.checkpoint.export:
            self._export(step, models, rest)
        return paths

    def _export(self, step: int, models: Mapping[str, tinker.TrainingClient], rest: tinker.RestClient) -> None:
        """Write each model as a whole Hugging Face model, in the step's folder."""
        for role, client in models.items():
            folder = self._folder(step) / role
            download = folder.with_name(f"{role}-adapter")
            download_model(client, rest, f"export-{step}", download)
            if (download / peft.CONFIG).exists():
                merge(download, folder, self._config.model)
            else:
                download.rename(folder)

    def commit(self, state: State, rest: tinker.RestClient) -> None:
        """Make this the state to resume from, and only then drop the oldest."""
        folder = self._folder(state.step)
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"{STATE}.new"
        draft.write_text(_encode_state(state))
        sync(*folder.rglob("*"), *self._config.output_dir.glob("*.jsonl"))
        for path in state.models.values():
            rest.set_checkpoint_ttl_from_tinker_path(path, None).result()
        draft.replace(folder / STATE)
        sync(folder, self._root, self._config.output_dir)
        for old in committed_folders(self._config.output_dir)[: -self._config.checkpoint.keep]:
            self._delete(old, rest)

    def _delete(self, folder: Path, rest: tinker.RestClient) -> None:
        """The state goes last, so that an interrupted removal is taken up again."""
        for path in read_state(folder).models.values():
            with contextlib.suppress(tinker.NotFoundError):
                rest.delete_checkpoint_from_tinker_path(path).result()
        for export in folder.glob("*/"):
            shutil.rmtree(export)
        shutil.rmtree(folder)

    def _folder(self, step: int) -> Path:
        return self._root / f"step_{step:06}"


def committed_folders(output_dir: Path) -> list[Path]:
    """Those of a run's checkpoints, the oldest first."""
    return sorted(path.parent for path in output_dir.glob(f"checkpoints/step_*/{STATE}"))


def _encode_state(state: State) -> str:
    """The keys are a released format. They stay as they are when a field of `State` is renamed or added."""
    return json.dumps(
        {
            "version": VERSION,
            "run_id": state.run_id,
            "identity": state.identity,
            "kl_coefficient": state.kl_coefficient,
            "step": state.step,
            "models": state.models,
            "rollouts": state.rollouts,
            "start": state.start,
        }
    )


def read_state(folder: Path) -> State:
    try:
        stored = json.loads((folder / STATE).read_bytes())
        version = stored["version"]
        if version > VERSION:
            raise UserError(f"{folder} has format version {version}, and this Tinsmith reads up to {VERSION}.")
        return State(
            run_id=stored["run_id"],
            identity=stored["identity"],
            kl_coefficient=stored["kl_coefficient"],
            step=stored["step"],
            models=stored["models"],
            rollouts=stored["rollouts"],
            start=stored["start"] if version > 1 else None,
        )
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{folder / STATE} is damaged; delete its folder to resume from the one before.") from None


def download_model(client: tinker.TrainingClient, rest: tinker.RestClient, name: str, folder: Path) -> None:
    """Write a PEFT adapter or a whole Hugging Face model into a new folder. `name` is free again afterwards."""
    path = client.save_weights_external(name, UNCOMMITTED_TTL_SECONDS).result().path
    _download(rest.get_external_weights_urls(path).result().urls, folder)
    rest.delete_checkpoint_from_tinker_path(path).result()


def _download(urls: Mapping[str, str], folder: Path) -> None:
    folder.mkdir(parents=True)
    for name, url in urls.items():
        try:
            path = folder / Path(name).name
            with httpx.stream("GET", url, timeout=600) as response, path.open("wb") as file:
                response.raise_for_status()
                file.writelines(response.iter_bytes())
        except httpx.HTTPError as error:
            raise UserError(f"The export's {name} could not be downloaded: {error}") from None
