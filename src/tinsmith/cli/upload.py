"""`tinsmith upload`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tinsmith.errors import UserError

if TYPE_CHECKING:
    import tinker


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
    require_reachable(url, "start one, or give its address with --url")
    try:
        rest = tinker.RestClient(base_url=url, api_key=os.environ.get("TINKER_API_KEY", LOCAL_KEY))
        path = upload_adapter(rest, base_model or _named_base_model(rest, folder), folder)
    except tinker.TinkerError as error:
        raise UserError(f"The upload failed: {reason_of(error)}") from None
    for note in upload_notes(folder):
        typer.echo(note, err=True)
    typer.echo(path)


def _named_base_model(rest: "tinker.RestClient", folder: Path) -> str:
    """An adapter fits any model of its shape, so a server with another name is never taken for the right one."""
    from tinsmith.families.config import read_json
    from tinsmith.weights.peft import CONFIG

    named = read_json(folder / CONFIG).get("base_model_name_or_path")
    served = [str(model.model_name) for model in rest.get_server_capabilities().result().supported_models]
    if named not in served:
        claim = f"is for {named!s:.200}" if named else "names no base model"
        raise UserError(
            f"The adapter {claim}, and the server runs {', '.join(served)}; say with --base-model which it belongs to."
        )
    return str(named)
