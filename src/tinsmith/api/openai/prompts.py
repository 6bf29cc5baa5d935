"""The variables that a chat request gives its template, for tools, thinking and how the prompt ends."""

from collections.abc import Mapping
from typing import Any

from tinsmith.errors import UserError
from tinsmith.weights.harmony import EFFORTS
from tinsmith.weights.replies import ReplyFormat
from tinsmith.weights.tokenizer import Tokenizer


def thinking_variables(effort: bool | str | None, tokenizer: Tokenizer, reply_format: ReplyFormat) -> dict[str, Any]:
    """What `reasoning_effort` means to a template. To one with a switch and no levels, every level means "on"."""
    if effort is None:
        return {}
    if reply_format.harmony:
        if effort is not True and effort not in EFFORTS:
            raise UserError(f"This model always thinks, so reasoning_effort must be one of {', '.join(EFFORTS)}.")
        return {} if effort is True else {"reasoning_effort": effort}
    wanted = effort not in (False, "none")
    variables: dict[str, Any] = {}
    if "enable_thinking" in tokenizer.template_source:
        variables["enable_thinking"] = wanted
    if "reasoning_effort" in tokenizer.template_source and isinstance(effort, str) and (wanted or not variables):
        variables["reasoning_effort"] = effort
    is_so_anyway = effort is True if reply_format.thinks else not wanted
    if not variables and not is_so_anyway:
        raise UserError(
            "This model's chat template has no setting for thinking, so reasoning_effort cannot be honoured."
        )
    return variables


def joined_variables(template_kwargs: Mapping[str, Any], from_options: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in from_options.items():
        if template_kwargs.get(name, value) != value:
            raise UserError(f"chat_template_kwargs.{name} contradicts the request's other options; leave it out.")
    return {**template_kwargs, **from_options}
