"""The model that a run has trained: finding it from the output folder, fetching it, and telling people of it."""

import argparse
import json
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tinsmith.errors import UserError
from tinsmith.families.config import read_json
from tinsmith.rl.checkpoints import STATE, committed_folders, download_model, read_state
from tinsmith.rl.config.shared import Server
from tinsmith.rl.servers import open_server
from tinsmith.store.offline import fetched_checkpoint

SERVER_FOLDER = "server"


@dataclass(frozen=True)
class Result:
    """The actor in one checkpoint of a run, and where the server keeps it."""

    output_dir: Path
    step: int
    path: str
    model: str
    url: str | None
    """`None` for the run's own server."""
    storage: dict[str, str]
    """The flags with which that server keeps its database or its checkpoints elsewhere."""
    commit: str | None
    quantize: str | None = None

    @property
    def state_dir(self) -> Path:
        return self.output_dir / SERVER_FOLDER


def is_run_folder(folder: Path) -> bool:
    """Whether it is a run's output folder, or that of one of its checkpoints."""
    return (folder / "metrics.jsonl").exists() or (folder / STATE).exists()


def find_result(folder: Path) -> Result:
    """That of a checkpoint's folder, or the latest in an output folder."""
    if (folder / STATE).exists():
        checkpoint = folder
        output_dir = folder.resolve().parents[1]
    else:
        output_dir = folder
        checkpoints = committed_folders(folder)
        if not checkpoints:
            raise UserError(f"The run in {folder} has no checkpoint yet.")
        checkpoint = checkpoints[-1]
    state = read_state(checkpoint)
    settings = read_json(output_dir / "config.json")
    server = settings["server"]
    commit = state.identity.get(f"commit of {settings['model']}@{settings.get('revision') or 'main'}")
    storage = _storage_flags(server["flags"])
    actor = state.models["actor"]
    quantize = server.get("quantize")
    return Result(output_dir, state.step, actor, settings["model"], server["url"], storage, commit, quantize)


@contextmanager
def fetched_result(result: Result) -> Iterator[Path]:
    """A temporary folder with a checkpoint's files or, from a running server, a PEFT adapter or a whole model."""
    if result.url is None:
        database_url = result.storage.get("--database-url")
        checkpoints_base = result.storage.get("--checkpoints-base")
        with fetched_checkpoint(result.path, result.state_dir.resolve(), database_url, checkpoints_base) as folder:
            yield folder
        return
    with tempfile.TemporaryDirectory(prefix="tinsmith-") as scratch:
        folder = Path(scratch, "result")
        with open_server(result.model, Server(url=result.url)) as server:
            client = server.service.create_training_client_from_state(result.path).result()
            download_model(client, server.rest, "export", folder)
        yield folder


def describe_result(result: Result) -> str:
    """Where the model is, and the commands to chat with it and to export it."""
    lines = [f"The model after step {result.step} is {result.path}", "", "To chat with it:"]
    url = result.url or "http://127.0.0.1:8000"
    key = ' -H "X-API-Key: $TINKER_API_KEY"' if result.url else ""
    if result.url is None:
        serve = ["tinsmith", "serve", "--base-model", result.model, "--state-dir", str(result.state_dir)]
        if result.commit:
            serve += ["--revision", result.commit]
        if result.quantize:
            serve += ["--quantize", result.quantize]
        # A database's URL may hold a password.
        serve += [word for flag in result.storage for word in (flag, "AS-IN-THE-CONFIG")]
        lines += [f"  {shlex.join(serve)}", f"and then use the playground at {url}, or:"]
    body = json.dumps({"model": result.path, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 200})
    route = f"{url.rstrip('/')}/v1/chat/completions"
    lines.append(f"  curl {shlex.quote(route)}{key} -H 'Content-Type: application/json' -d {shlex.quote(body)}")
    merge = ["tinsmith", "merge", str(result.output_dir), str(result.output_dir / "merged")]
    lines += ["", "To export it as a Hugging Face model:", f"  {shlex.join(merge)}"]
    return "\n".join(lines)


def _storage_flags(flags: list[str]) -> dict[str, str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--database-url", "--checkpoints-base"):
        parser.add_argument(flag, dest=flag, default=argparse.SUPPRESS)
    return vars(parser.parse_known_args(flags)[0])
