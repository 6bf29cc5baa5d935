"""A model's tokenizer and chat template, as its files have them.

transformers would import torch, and it rebuilds the tokenizers of some model types by rules of its own.
"""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tinsmith.errors import UserError
from tinsmith.weights.harmony import harmony_message, harmony_tool, is_harmony

SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
DEFAULTS = {"add_generation_prompt": True, "tools": None, "documents": None}
OLDER_ROLES = {"developer": "system", "ipython": "tool"}
"""Roles that only some templates know, and what the others call them."""
_TAG = "tinsmithmessage"
_END_TAG = "tinsmithend"


class Tokenizer:
    """Turns text into a model's tokens and back, and chat messages into the text of its prompt."""

    def __init__(self, folder: Path, template: str | None = None) -> None:
        """A `template` replaces the model's own."""
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"Text needs the model's tokenizer.json, which cannot be read: {error}.") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = json.loads(_read_if_present(folder / "tokenizer_config.json") or "{}")
        self._special_tokens = _special_tokens(config)
        self._template_is_users = bool(template)
        self.template_source = template or _template_source(folder, config, "default") or ""
        self._template = _compile(self.template_source) if self.template_source else None
        tool_source = None if template else _template_source(folder, config, "tool_use")
        self._tool_template = _compile(tool_source) if tool_source else self._template
        """A few models, such as Hermes, have a second template for chats with tools."""

    @property
    def has_template(self) -> bool:
        return self._template is not None

    @property
    def end_of_turn(self) -> int | None:
        """The tokenizer's `eos_token`. Chat models often end a turn with it, though `config.json` may not list it."""
        return self._tokenizer.token_to_id(self._special_tokens.get("eos_token", ""))

    def token_id(self, text: str) -> int | None:
        """The token that stands for exactly this marker, such as `<think>`, if there is one."""
        return self._tokenizer.token_to_id(text)

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """With `special`, the tokenizer adds its own tokens, such as the one that begins a text."""
        # Only the batch call releases the GIL.
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids

    def decode(self, tokens: Sequence[int], *, special: bool = True) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=not special)

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """The prompt that asks for the assistant's next turn.

        Many templates skip a message whose role they do not know, and Qwen3.5's fails on it. Such a message is given
        the role's older name, if it has one. If it is still left out, the chat is refused. A template that the user
        gave may mean to leave it out, and only gets a warning.
        """
        try:
            text = self._apply_template(messages, variables)
            dropped = self._dropped_messages(messages, variables)
        except UserError:
            dropped = [index for index, message in enumerate(messages) if message.get("role") in OLDER_ROLES]
            if not dropped:
                raise
        renamable = [index for index in dropped if messages[index].get("role") in OLDER_ROLES]
        renamed = list(messages)
        if renamable:
            for index in renamable:
                renamed[index] = {**messages[index], "role": OLDER_ROLES[messages[index]["role"]]}
            text = self._apply_template(renamed, variables)
            dropped = self._dropped_messages(renamed, variables)
        if dropped == [0]:
            joined = self._with_system_in_last_question(renamed, variables)
            if joined:
                return self._apply_template(joined, variables)
        if dropped:
            index = dropped[0]
            problem = f"leaves out message {index + 1}, whose role is {messages[index].get('role')!r}"
            if not self._template_is_users:
                raise UserError(f"The model's chat template {problem}; change its role, or join it to another.")
            warnings.warn(f"The given chat template {problem}.", stacklevel=1)
        return text

    def render_unfinished(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """The prompt that goes on from the text of the last message, in place of a new turn."""
        *earlier, last = messages
        # The space after the tag shows whether the template trims the text.
        tagged = {**last, "content": f"{last['content']}{_END_TAG} "}
        text = self.render([*earlier, tagged], {**variables, "add_generation_prompt": False})
        prompt, found, rest = text.rpartition(_END_TAG)
        if not found:
            raise UserError("The model's chat template leaves out the last message's text, so it cannot be continued.")
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _with_system_in_last_question(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> list[Mapping[str, Any]] | None:
        """Mistral's templates put the system message before the user's last words, but only while those end the chat.

        For such a template, this gives the chat with the two joined, so that the prompt stays as it was then.
        """
        system, *others = messages
        questions = [index for index, message in enumerate(others) if message.get("role") == "user"]
        if system.get("role") != "system" or not questions:
            return None
        last = questions[-1]
        if not isinstance(others[last].get("content"), str):
            return None
        joined = list(others)
        joined[last] = {**others[last], "content": f"{system['content']}\n\n{others[last]['content']}"}
        as_asked = self._apply_template([system, *others[: last + 1]], variables)
        if as_asked != self._apply_template(joined[: last + 1], variables):
            return None
        return joined

    def _dropped_messages(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> list[int]:
        """The indices of the messages whose text does not reach the prompt.

        Templates trim and escape text, and cut reasoning from its start, so the text itself cannot be searched for.
        A numbered tag is put at its end instead. Beside tool calls, a template may rightly show only those.
        """
        tagged = list(messages)
        expected = []
        for index, message in enumerate(messages):
            content = message.get("content")
            if isinstance(content, str) and content.strip() and not message.get("tool_calls"):
                tagged[index] = {**message, "content": f"{content}{_TAG}{index}x"}
                expected.append(index)
        text = self._apply_template(tagged, variables)
        found = set(re.findall(rf"{_TAG}(\d+)x", text, re.IGNORECASE))
        return [index for index in expected if str(index) not in found]

    def _apply_template(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        template = self._tool_template if variables.get("tools") else self._template
        if template is None:
            raise UserError("This model has no chat template; use the completions route.")
        in_harmony = is_harmony(self.template_source)
        if in_harmony:
            messages = [harmony_message(message) for message in messages]
        try:
            if in_harmony and variables.get("tools"):
                variables = {**variables, "tools": [harmony_tool(tool) for tool in variables["tools"]]}
            text = template.render({**DEFAULTS, **self._special_tokens, **variables}, messages=messages)
        except Exception as error:  # A template is a program, and may fail in any way on what a client sends.
            raise UserError(f"The model's chat template refused these messages: {error}") from None
        # A call's arguments may hold the escape of half a surrogate pair, which has to stay an escape.
        return text.encode(errors="backslashreplace").decode()


def _read_if_present(path: Path) -> str:
    if not path.exists():
        return ""
    return path.read_text(encoding="utf-8-sig")


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The text of each special token. A config gives either that, or an object with it as its `content`."""
    tokens = {}
    for name in SPECIAL_TOKENS:
        token = config.get(name)
        if token:
            tokens[name] = token if isinstance(token, str) else token["content"]
    return tokens


def _template_source(folder: Path, config: Mapping[str, Any], name: str) -> str | None:
    """The model's own template of this name. One without a name is the default."""
    file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
    source = _read_if_present(folder / file)
    if source:
        return source
    in_config = config.get("chat_template")
    if isinstance(in_config, list):
        return next((entry["template"] for entry in in_config if entry["name"] == name), None)
    return in_config if name == "default" else None


def _compile(source: str) -> jinja2.Template:
    try:
        return _environment().from_string(_without_generation_marks(source))
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"The chat template is not valid Jinja, in line {error.lineno}: {error}") from None


def _without_generation_marks(source: str) -> str:
    """They mark tokens to train on. A block that is always taken keeps their effect on white space."""
    opened = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", source)
    return re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", opened)


def _environment() -> ImmutableSandboxedEnvironment:
    """What Hugging Face chat templates are written for."""

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: Any, **options: Any) -> str:
        options.setdefault("ensure_ascii", False)
        return json.dumps(value, **options)

    def format_now(form: str) -> str:
        return datetime.now().strftime(form)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=format_now)
    return environment
