"""Reading `adapter_config.json`: whether it is plain LoRA, and the rank and alpha that it gives each module."""

import math
import re
import time
from collections.abc import Sequence
from typing import Any

import regex

from tinsmith.errors import UserError
from tinsmith.weights.parameters import AdaptedModule

CONFIG = "adapter_config.json"
CHOICES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "nora"),  # The others change or freeze weights.
}
UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_modules", "base_model_name_or_path"),
    # The tensors show what came of these.
    *("task_type", "modules_to_save", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # These leave the adapter's function as it is.
    *("peft_version", "revision", "auto_mapping", "inference_mode", "lora_dropout", "eva_config"),
    *("megatron_core", "qalora_group_size", "runtime_config"),
}
VARIANTS = {
    *CHOICES,
    *("fan_in_fan_out", "trainable_token_indices", "layer_replication"),
    *("lora_bias", "target_parameters", "ensure_weight_tying", "alora_invocation_tokens"),
    *("use_dora", "use_qalora", "use_bdlora", "megatron_config", "loftq_config", "corda_config", "astra_config"),
    *("lora_ga_config", "velora_config", "monteclora_config", "arrow_config", "kasa_config"),
}
"""The other keys that PEFT reads, up to the version `KNOWN_PEFT`."""
KNOWN_PEFT = (0, 22)
PARAMETER_ENDINGS = ("gate_up_proj", "down_proj", "gate.weight", "router.weight")
"""Of the `target_parameters` that are plain LoRA: the experts' matrices, and their router's."""
NOTE_PREFIXES = ("unsloth_", "_")
"""Of keys in which other tools keep notes."""
WHOLE_NAME = "(?:{})$"
END_OF_NAME = r"(.*\.)?({})$"
LONGEST_PATTERN = 1000
MATCHING_SECONDS = 3.0
"""For all the regular expressions under one key, such as `rank_pattern`. They can take for ever."""


def require_plain_lora(config: dict[str, Any]) -> None:
    for key, value in config.items():
        is_plain = not value or key in UNDERSTOOD or value in CHOICES.get(key, ())
        if key == "target_parameters" and isinstance(value, list):
            is_plain = all(str(target).endswith(PARAMETER_ENDINGS) for target in value)
        if not is_plain and not _is_ignored_by_peft(key, config):
            raise UserError(f"{CONFIG} sets {key} to {value!r:.60}, which is not supported: only plain LoRA is.")


def read_rank(config: dict[str, Any]) -> int:
    """That of every module which `rank_pattern` leaves out."""
    return _require_rank("r", config.get("r"))


def read_modules(config: dict[str, Any], names: Sequence[str]) -> list[AdaptedModule]:
    """The rank and alpha of the modules with these names. Rank-stabilised LoRA becomes a larger alpha."""
    default_rank = read_rank(config)
    default_alpha = _require_alpha("lora_alpha", config.get("lora_alpha"))
    stabilised = config.get("use_rslora") or False
    if not isinstance(stabilised, bool):
        raise UserError(f"use_rslora in {CONFIG} must be true or false, not {stabilised!r:.60}.")
    ranks = _apply_pattern(config, "rank_pattern", names)
    alphas = _apply_pattern(config, "alpha_pattern", names)
    modules = []
    for name in names:
        rank = _require_rank("Each value of rank_pattern", ranks.get(name, default_rank))
        alpha = _require_alpha("Each value of alpha_pattern", alphas.get(name, default_alpha))
        if stabilised:
            alpha *= math.sqrt(rank)
        modules.append(AdaptedModule(name, rank, alpha))
    return modules


def require_targeted(config: dict[str, Any], names: Sequence[str]) -> None:
    """PEFT would ignore the tensors of the modules that the config leaves out."""
    names = [name.replace("unembed_tokens", "lm_head") for name in names]
    parameters = [str(target) for target in read_target_parameters(config)]
    modules = [name for name in names if not is_listed(name, parameters)]
    targeted = _chosen_by(config, "target_modules", modules)
    if targeted is not None:
        _refuse_stray("target_modules", sorted(set(modules) - set(targeted)))
    _refuse_stray("exclude_modules", _chosen_by(config, "exclude_modules", modules) or [])
    _refuse_stray("layers_to_transform", _in_other_layers(config, modules))


def _chosen_by(config: dict[str, Any], key: str, names: Sequence[str]) -> list[str] | None:
    """The names that a list or a regular expression chooses, or `None` if that cannot be told."""
    choice = config.get(key)
    if isinstance(choice, list):
        targets = [str(target).replace("unembed_tokens", "lm_head") for target in choice]
        return [name for name in names if is_listed(name, targets)]
    if not isinstance(choice, str) or choice.lower() == "all-linear" or not _is_quick_to_compile(choice):
        return None
    return _matching(key, choice, names, time.process_time() + MATCHING_SECONDS, WHOLE_NAME)


def _in_other_layers(config: dict[str, Any], names: Sequence[str]) -> list[str]:
    """As in PEFT, `layers_to_transform` does not hold for a module that `target_modules` names in full."""
    layers = config.get("layers_to_transform")
    if type(layers) is int:
        layers = [layers]
    targets = config.get("target_modules")
    if not layers or not isinstance(layers, list) or not isinstance(targets, list):
        return []
    parts = tuple(f".layers.{layer}." for layer in layers)
    return [name for name in names if name not in targets and not any(part in name for part in parts)]


def _refuse_stray(key: str, stray: Sequence[str]) -> None:
    if stray:
        raise UserError(f"The adapter has tensors for {stray[0]}, which {key} in {CONFIG} leaves out.")


def read_target_parameters(config: dict[str, Any]) -> list[str]:
    return config.get("target_parameters") or []


def is_listed(name: str, targets: Sequence[str]) -> bool:
    """As in PEFT, a target is the end of a name, from a dot on."""
    return f".{name}".endswith(tuple(f".{target}" for target in targets))


def training_notes(config: dict[str, Any]) -> list[str]:
    """Sentences on how training this adapter here differs from what its config says."""
    dropout = config.get("lora_dropout")
    if not dropout:
        return []
    return [f"The adapter has a lora_dropout of {dropout!r:.20}. Its outputs are kept, but it trains without dropout."]


def _is_ignored_by_peft(key: str, config: dict[str, Any]) -> bool:
    """From a newer PEFT, or one that is not named, an unknown key may turn on a variant of LoRA."""
    if key.startswith(NOTE_PREFIXES):
        return True
    release = re.fullmatch(r"(\d{1,4})\.(\d{1,4})\.\d+", str(config.get("peft_version")))
    if release is None:
        return False
    written_by = (int(release[1]), int(release[2]))
    return written_by <= KNOWN_PEFT and key not in VARIANTS


def _require_rank(what: str, rank: object) -> int:
    if type(rank) is not int or not 0 < rank < 2**31:
        raise UserError(f"{what} in {CONFIG} must be a positive integer, not {rank!r:.60}.")
    return rank


def _require_alpha(what: str, alpha: object) -> float:
    if not isinstance(alpha, int | float) or isinstance(alpha, bool) or not 0 < alpha < 2**63:
        raise UserError(f"{what} in {CONFIG} must be a positive number, not {alpha!r:.60}.")
    return float(alpha)


def _apply_pattern(config: dict[str, Any], pattern: str, names: Sequence[str]) -> dict[str, object]:
    """As in PEFT, a module takes the value of the first key that matches the end of its name, from a dot on."""
    values = config.get(pattern) or {}
    if not isinstance(values, dict):
        raise UserError(f"{pattern} in {CONFIG} must be an object with module names as keys, not {values!r:.60}.")
    deadline = time.process_time() + MATCHING_SECONDS
    found: dict[str, object] = {}
    for key, value in values.items():
        if not _is_quick_to_compile(key):
            raise UserError(
                f"The key {key!r:.60} of {pattern} in {CONFIG} has braces or over {LONGEST_PATTERN:,} characters; "
                "use module names in its place."
            )
        unmatched = [name for name in names if name not in found]
        found |= dict.fromkeys(_matching(pattern, key, unmatched, deadline, END_OF_NAME), value)
    return found


def _is_quick_to_compile(expression: str) -> bool:
    """Counted repeats are written out when they are compiled, which no timeout covers."""
    return len(expression) <= LONGEST_PATTERN and "{" not in expression


def _matching(key: str, expression: str, names: Sequence[str], deadline: float, form: str) -> list[str]:
    """The names that a regular expression under this key of the config matches, once it is put in the `form`."""
    try:
        compiled = regex.compile(form.format(expression), cache_pattern=False)
    except (regex.error, RecursionError) as error:
        raise UserError(f"{expression!r:.60} of {key} in {CONFIG} is no regular expression: {error}.") from None
    matching = []
    try:
        for name in names:
            seconds_left = max(0.0, deadline - time.process_time())
            if compiled.match(name, timeout=seconds_left, concurrent=True):
                matching.append(name)
    except TimeoutError:
        raise UserError(f"{key} in {CONFIG} takes too long to match; use module names in it.") from None
    return matching
