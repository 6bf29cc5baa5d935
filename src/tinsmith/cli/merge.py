"""`tinsmith merge`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tinsmith.errors import UserError

SHOWN_DIFFERENCES = 20
AS_SERVED = typer.Option(help="As given to `serve`.", rich_help_panel="For a tinker:// path")


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


def command(
    checkpoint: Annotated[
        str,
        typer.Argument(help="A tinker:// path, or the folder of a run, checkpoint, PEFT adapter or converted model."),
    ],
    folder: Annotated[Path, typer.Argument(help="A new or empty folder for the model.")],
    verify: Annotated[
        str | None, typer.Option(help="A Hugging Face model that the result must equal, in names and values.")
    ] = None,
    base_model: Annotated[
        str | None, typer.Option(help="Where the base model is, if not where the checkpoint says.")
    ] = None,
    dtype: Annotated[
        Precision | None,
        typer.Option(help="float32, or a converted model's own. bfloat16 halves the size but loses small updates."),
    ] = None,
    state_dir: Annotated[Path, AS_SERVED] = Path("tinsmith-state"),
    database_url: Annotated[str | None, AS_SERVED] = None,
    checkpoints_base: Annotated[str | None, AS_SERVED] = None,
    revision: Annotated[
        str | None,
        typer.Option(help="The base model's branch, tag or commit, if not the one that the checkpoint says."),
    ] = None,
    allow_other_base: Annotated[
        bool, typer.Option("--allow-other-base", help="Merge into other weights than the adapter was trained on.")
    ] = False,
    unrounded: Annotated[
        bool, typer.Option("--unrounded", help="Merge into the weights as they were before --quantize rounded them.")
    ] = False,
) -> None:
    """Write a checkpoint as a whole Hugging Face model, on the CPU."""
    from tinsmith.rl.results import fetched_result, find_result, is_run_folder
    from tinsmith.store.offline import fetched_checkpoint
    from tinsmith.weights.base_model import fetch_model
    from tinsmith.weights.merge import NOT_ROUNDED, differences, merge

    expected = fetch_model(verify) if verify else None
    dtype_name = dtype.value if dtype else None
    if checkpoint.startswith("tinker://"):
        state_dir = state_dir.expanduser().resolve()
        with fetched_checkpoint(checkpoint, state_dir, database_url, checkpoints_base) as source:
            merge(source, folder, base_model, dtype_name, revision, allow_other_base, unrounded)
    elif is_run_folder(Path(checkpoint).expanduser()):
        with fetched_result(find_result(Path(checkpoint).expanduser())) as source:
            if (source / "config.json").exists():
                if unrounded:
                    raise UserError(NOT_ROUNDED)
                _keep_whole_model(source, folder, base_model or revision, dtype_name)
            else:
                merge(source, folder, base_model, dtype_name, revision, allow_other_base, unrounded)
    else:
        merge(Path(checkpoint).expanduser(), folder, base_model, dtype_name, revision, allow_other_base, unrounded)
    typer.echo(f"Wrote {folder}.")
    if expected is None:
        return
    found = differences(folder, expected)
    if found:
        listed = "\n  ".join(found[:SHOWN_DIFFERENCES])
        raise UserError(f"{folder} differs from {verify} in {len(found)} of the tensors:\n  {listed}")
    typer.echo(f"It equals {verify}.")


def _keep_whole_model(source: Path, folder: Path, base_model: str | None, dtype: str | None) -> None:
    """A running server exports a run that has trained all the weights as a whole model, in float32."""
    from tinsmith.families.config import read_json
    from tinsmith.weights.base_model import WEIGHT_FILES, map_safetensors
    from tinsmith.weights.merge import write_model

    if base_model:
        raise UserError("The run has trained a whole model, so it takes no --base-model or --revision.")
    dtype = dtype or "float32"
    stored = (entry for file in sorted(source.glob(WEIGHT_FILES)) for entry in map_safetensors(file).items())
    tensors = ((name, tensor.astype(dtype, copy=False)) for name, tensor in stored)
    write_model(folder, source, read_json(source / "config.json") | {"dtype": dtype}, tensors)
