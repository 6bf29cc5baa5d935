"""`tinsmith upload`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from tinsmith.errors import UserError

NOT_SERVED = "is not served here"
"""In the server's refusal of a base model."""


def command(
    folder: Annotated[Path, typer.Argument(help="With adapter_config.json and adapter_model.safetensors.")],
    url: Annotated[
        str, typer.Option(envvar="TINKER_BASE_URL", help="The server. Its key is read from TINKER_API_KEY.")
    ] = "http://127.0.0.1:8000",
    base_model: Annotated[
        str | None, typer.Option(help="The served model that the adapter is for, if not the one that it names.")
    ] = None,
) -> None:
    """Bring a PEFT adapter to a running server, and print its tinker:// path."""
    os.environ["TINKER_TELEMETRY"] = "0"
    import tinker

    from tinsmith.launch import LOCAL_KEY, reason_of, require_reachable
    from tinsmith.uploading import describe_adapter, upload_adapter, upload_notes

    folder = folder.expanduser()
    url = url.rstrip("/")
    describe_adapter(folder)
    named = base_model or _named_base_model(folder)
    require_reachable(url, "start one, or give its address with --url")
    try:
        rest = tinker.RestClient(base_url=url, api_key=os.environ.get("TINKER_API_KEY", LOCAL_KEY))
        path = upload_adapter(rest, named, folder)
    except tinker.TinkerError as error:
        reason = reason_of(error)
        if NOT_SERVED in reason and not base_model:
            reason += " The adapter names that model; say with --base-model which it belongs to."
        raise UserError(f"The upload failed: {reason}") from None
    for note in upload_notes(folder):
        typer.echo(note, err=True)
    typer.echo(path)


def _named_base_model(folder: Path) -> str:
    """An adapter fits any model of its shape, so a server's only model is never taken for the right one."""
    from tinsmith.families.config import read_json
    from tinsmith.weights.peft import CONFIG

    named = read_json(folder / CONFIG).get("base_model_name_or_path")
    if not named:
        raise UserError("The adapter names no base model; say with --base-model which it belongs to.")
    return str(named)
