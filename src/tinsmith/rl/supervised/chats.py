"""From rows to chats, in the shapes in which people keep them: OpenAI's, ShareGPT's, Alpaca's and TRL's."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tinsmith.errors import UserError
from tinsmith.rl.config.supervised import ChatData, DpoData, SftData
from tinsmith.rl.data.examples import NothingToLearnError
from tinsmith.rl.data.messages import Messages, is_blank, is_chat_text, read_messages
from tinsmith.rl.tables import Row

CHAT_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("instruction", "prompt", "question")
INPUT_COLUMNS = ("input", "context")
"""Text that follows the prompt, as in Alpaca and Dolly. In a row without a prompt, it is the prompt."""
COMPLETION_COLUMNS = ("completion", "output", "response", "answer")
SYSTEM_COLUMNS = ("system", "system_prompt")
_NAMES_A_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt|system)["']""", re.IGNORECASE)

Notify = Callable[[str], None]
"""Tells the person at the terminal something, once however often it is called."""


@dataclass(frozen=True)
class Conversation:
    """A finished chat, and the turns of it to train on."""

    messages: Messages
    trained: list[int]
    """Indices of the assistant's messages."""
    tools: list[Any] | None = None


def key_columns(data: ChatData) -> list[str]:
    """The names by which a CSV file's header is found."""
    if isinstance(data, DpoData):
        return [data.chosen_column]
    return [data.prompt_column] if data.prompt_column else [*CHAT_COLUMNS, *PROMPT_COLUMNS, *INPUT_COLUMNS]


def read_chat(row: Row, data: SftData, notify: Notify) -> Conversation:
    """A whole chat, whose every reply is trained on; or a prompt and its completion."""
    cells = _Cells(row)
    messages = _prompt(cells, data)
    if not messages:
        names = ", ".join(key_columns(data))
        raise UserError(f"{row.where} has none of the columns {names}, only {cells.names}; set data.prompt_column.")
    first_trained = 0
    if data.completion_column or messages[-1]["role"] != "assistant":
        column = cells.find(COMPLETION_COLUMNS, data.completion_column, "completion_column")
        if column:
            first_trained = len(messages)
            messages += _reply(cells, column)
        elif not any(message["role"] == "assistant" for message in messages) and not cells.has(CHAT_COLUMNS):
            names = ", ".join(COMPLETION_COLUMNS)
            raise UserError(
                f"{row.where} has no reply: none of the columns {names}, only {cells.names}; "
                "set data.completion_column."
            )
    chat = _conversation(messages, first_trained, cells, data, notify)
    cells.report_unread(notify)
    if data.train_on == "last":
        return Conversation(chat.messages, chat.trained[-1:], chat.tools)
    return chat


def read_pair(row: Row, data: DpoData, notify: Notify) -> tuple[Conversation, Conversation]:
    """The chosen and the rejected chat. Each is trained on from the first message in which they differ."""
    cells = _Cells(row)
    chosen = _reply(cells, cells.require(data.chosen_column, "chosen_column"))
    rejected = _reply(cells, cells.require(data.rejected_column, "rejected_column"))
    are_whole_chats = [any(message["role"] == "user" for message in side[:2]) for side in (chosen, rejected)]
    if not all(are_whole_chats):
        if any(are_whole_chats):
            raise UserError(f"{row.where} has a whole chat on one side and only a reply on the other.")
        prompt = _prompt(cells, data)
        if not prompt:
            raise UserError(f"{row.where} has no prompt, only the columns {cells.names}; set data.prompt_column.")
        if prompt[-1]["role"] == "assistant":
            raise UserError(f"{row.where} has a prompt that ends with the assistant's turn; see data.prompt_column.")
        chosen = prompt + chosen
        rejected = prompt + rejected

    differences = [index for index, pair in enumerate(zip(chosen, rejected, strict=False)) if pair[0] != pair[1]]
    if not differences:
        raise NothingToLearnError(f"{row.where} has the same reply as chosen and as rejected.")
    first = differences[0]
    if chosen[first]["role"] != "assistant" or rejected[first]["role"] != "assistant":
        raise UserError(f"{row.where} has a chosen and a rejected chat with different prompts, in message {first + 1}.")
    pair = _conversation(chosen, first, cells, data, notify), _conversation(rejected, first, cells, data, notify)
    cells.report_unread(notify)
    return pair


class _Cells:
    """A row, and which of its columns have been read."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.names = ", ".join(row.cells)
        self._read: set[str] = set()

    def has(self, names: Sequence[str]) -> bool:
        return any(self.row.column(name) for name in names)

    def require(self, name: str, setting: str) -> str:
        column = self.row.column(name)
        if column is None:
            raise UserError(f"{self.row.where} has no column {name}, only {self.names}; see data.{setting}.")
        return column

    def find(self, usual: Sequence[str], chosen: str | None = None, setting: str | None = None) -> str | None:
        """The `chosen` column, or else the one with a usual name. `setting` is the config key that chooses."""
        if chosen and setting:
            return self.require(chosen, setting)
        present = [column for column in map(self.row.column, usual) if column]
        filled = [column for column in present if not is_blank(self.row.cells[column])]
        if len(filled) > 1:
            remedy = f"choose one with data.{setting}" if setting else "rename one"
            raise UserError(f"{self.row.where} has both {filled[0]} and {filled[1]}; {remedy}.")
        return next(iter(filled or present), None)

    def take(self, column: str | None) -> Any:
        """`None` for a cell that is blank or missing. A number becomes text, so that 42, 42.0 and "42" are the same."""
        if column is None:
            return None
        self._read.add(column)
        cell = self.row.cells[column]
        if is_blank(cell):
            return None
        if isinstance(cell, int | float) and not isinstance(cell, bool):
            return str(cell).removesuffix(".0")
        return cell

    def report_unread(self, notify: Notify) -> None:
        for column, cell in self.row.cells.items():
            if column not in self._read and not is_blank(cell):
                notify(f"The column {column} is not used.")


def _prompt(cells: _Cells, data: ChatData) -> Messages:
    """What the row has before its completion, which may be a whole chat. Empty if it has no such column."""
    row = cells.row
    column = None if data.prompt_column else cells.find(CHAT_COLUMNS, None, "prompt_column")
    if column and not is_blank(row.cells[column]):
        chat = cells.take(column)
        if isinstance(chat, str) and not is_chat_text(chat):
            raise UserError(f"{row.where}: {column} must be a list of messages, or be named as data.prompt_column.")
        return read_messages(chat, row, column)

    column = cells.find(PROMPT_COLUMNS, data.prompt_column, "prompt_column") or column
    input_column = cells.find(INPUT_COLUMNS)
    if column is None:
        column = input_column
    if column is None:
        return []
    prompt = cells.take(column)
    further = cells.take(input_column) if input_column != column else None
    if further is not None:
        if not isinstance(further, str) or not isinstance(prompt, str | None):
            raise UserError(f"{row.where}: {column} and {input_column} must both be text, to be joined.")
        prompt = f"{prompt}\n\n{further}" if prompt else further
    if prompt is None:
        raise NothingToLearnError(f"{row.where} has an empty {column}.")
    return _history(cells) + read_messages(prompt, row, column)


def _history(cells: _Cells) -> Messages:
    """Alpaca's earlier turns, as pairs of texts."""
    pairs = _structure(cells, "history") or []
    messages = []
    for pair in pairs:
        if not isinstance(pair, list) or [type(text) for text in pair] != [str, str]:
            raise UserError(f"{cells.row.where}: history must be a list of [prompt, reply] pairs.")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return messages


def _reply(cells: _Cells, column: str) -> Messages:
    """A reply may well be JSON with keys like a message's. It is taken for messages only if it names a speaker."""
    cell = cells.take(column)
    if cell is None:
        raise NothingToLearnError(f"{cells.row.where} has an empty {column}.")
    if isinstance(cell, str) and not _NAMES_A_SPEAKER.search(cell):
        return [{"role": "assistant", "content": cell}]
    return read_messages(cell, cells.row, column, "assistant")


def _conversation(messages: Messages, first: int, cells: _Cells, data: ChatData, notify: Notify) -> Conversation:
    """Add the row's system message and tools. The replies from index `first` on are trained on."""
    row = cells.row
    messages = [_with_parsed_calls(message, row) for message in messages]
    if messages[0]["role"] not in ("system", "developer"):
        system = cells.take(cells.find(SYSTEM_COLUMNS)) or data.system_prompt
        if not isinstance(system, str | None):
            raise UserError(f"{row.where}: the system prompt must be text.")
        if system is not None:
            messages = [{"role": "system", "content": system}, *messages]
            first += 1

    trained = []
    for index in range(first, len(messages)):
        message = messages[index]
        weight = message.get("weight", 1)
        if message["role"] != "assistant" or weight == 0:
            continue
        if weight != 1:
            raise UserError(f"{row.where} has a message with the weight {weight!r}; use 0 or 1.")
        if not any(earlier["role"] == "user" for earlier in messages[:index]):
            notify("An assistant's message before the user's first is context, and is not trained on.")
        elif message["content"].strip() or message.get("tool_calls"):
            trained.append(index)
        else:
            notify("An assistant's message that is empty is context, and is not trained on.")
    if not trained:
        raise NothingToLearnError(f"{row.where} has no reply to train on.")
    if trained[-1] < len(messages) - 1:
        notify("The messages after a chat's last reply teach nothing, and are left out.")
    return Conversation(messages, trained, _tools(cells))


def _structure(cells: _Cells, name: str) -> list[Any] | None:
    """A cell that holds a list, as such or as JSON text."""
    cell = cells.take(cells.row.column(name))
    parsed = _from_json(cell, cells.row)
    if not isinstance(parsed, list | None):
        raise UserError(f"{cells.row.where}: {name} must be a list, or one written as JSON.")
    return parsed


def _tools(cells: _Cells) -> list[Any] | None:
    """In OpenAI's form, which wraps each function. `functions` is its older name."""
    tools = []
    for given in _structure(cells, "tools") or _structure(cells, "functions") or []:
        tool = _from_json(given, cells.row)
        if not isinstance(tool, dict):
            raise UserError(f"{cells.row.where}: each of the tools must be a JSON object.")
        tools.append(tool if "function" in tool else {"type": "function", "function": tool})
    return tools or None


def _with_parsed_calls(given: dict[str, Any], row: Row) -> dict[str, Any]:
    """OpenAI keeps a call's arguments as JSON text. Templates expect an object, and garble or drop text."""
    message = dict(given)
    calls = message.pop("tool_calls", None)
    if "function_call" in message:
        calls = [message.pop("function_call")]
    # Templates know the thinking by this name only.
    for name in ("reasoning", "thinking"):
        if isinstance(message.get(name), str):
            message.setdefault("reasoning_content", message[name])
    if not calls:
        return message
    invalid = UserError(f"{row.where} has tool_calls that are not a list of calls with a name and JSON arguments.")
    calls = _from_json(calls, row)
    if not isinstance(calls, list):
        raise invalid
    message["tool_calls"] = []
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise invalid
        arguments = function.get("arguments", function.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = _from_json(arguments, row)
        if not isinstance(arguments, dict):
            raise invalid
        call_id = {"id": call["id"]} if "id" in call else {}
        parsed = {"name": function["name"], "arguments": arguments}
        message["tool_calls"].append({**call_id, "type": "function", "function": parsed})
    return message


def _from_json(cell: Any, row: Row) -> Any:
    """Text is parsed, and stays text if it is not JSON. Anything else loses the nulls that Arrow has added."""
    if not isinstance(cell, str):
        return _without_nulls(cell) if row.padded else cell
    try:
        return json.loads(cell)
    except ValueError:
        return cell


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_without_nulls(inner) for inner in value]
    return value
