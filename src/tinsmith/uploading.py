"""Bringing a PEFT adapter's folder to a server, as any client of the SDK would."""

import warnings
from pathlib import Path

import httpx
import tinker

from tinsmith.errors import UserError
from tinsmith.families.config import read_json
from tinsmith.weights.peft import CONFIG, map_adapter
from tinsmith.weights.peft_config import read_rank, require_plain_lora, training_notes


def upload_adapter(rest: tinker.RestClient, base_model: str, folder: Path) -> str:
    """The `tinker://` path of the uploaded adapter. `create_training_client_from_state` trains on from it."""
    lora_config = describe_adapter(folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is experimental")
        upload = rest.external_weights_upload_start(base_model, lora_config).result()
        for name, link in upload.urls.items():
            try:
                link.upload(folder / name)
            except httpx.HTTPStatusError as error:
                raise UserError(f"The server refused {name}: {error.response.text:.500}") from None
            except httpx.HTTPError as error:
                raise UserError(f"{name} could not be sent to the server: {error}") from None
        return rest.external_weights_upload_finish(upload.upload_id).result().tinker_path


def upload_notes(folder: Path) -> list[str]:
    """What a user should be told about training this adapter."""
    return training_notes(read_json(folder / CONFIG))


def describe_adapter(folder: Path) -> tinker.types.LoraConfig:
    """What an upload has to announce. What can be seen to be wrong without the base model is refused."""
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} is not the folder of a PEFT adapter: it has no {CONFIG}.")
    config = read_json(folder / CONFIG)
    require_plain_lora(config)
    matrices = [name for name in map_adapter(folder) if ".lora_" in name]
    in_layers = [name for name in matrices if ".layers." in name]
    in_mlps = [name for name in in_layers if ".mlp." in name]
    return tinker.types.LoraConfig(
        rank=read_rank(config),
        train_attn=len(in_layers) > len(in_mlps),
        train_mlp=bool(in_mlps),
        train_unembed=len(matrices) > len(in_layers),
    )
