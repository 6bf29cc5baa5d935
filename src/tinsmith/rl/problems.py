"""From rows to problems: a conversation to continue, and what the reward needs to judge the reply."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tinsmith.errors import UserError
from tinsmith.rl.config.reinforcement import Data
from tinsmith.rl.tables import Row, read_rows

Messages = list[dict[str, Any]]
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


@dataclass(frozen=True)
class Problem:
    """One row of the data: the chat messages to reply to, and what verl's reward functions are given."""

    messages: Messages
    ground_truth: Any = None
    data_source: str = ""
    extra_info: Any = None
    where: str = field(default="", compare=False)
    """The file and the line or row, for messages."""
    is_text: bool = field(default=False, compare=False)
    """Whether the row's prompt was plain text, and not chat messages."""


def read_problems(files: Sequence[str], data: Data, *, answers: bool) -> list[Problem]:
    """The problems of all the files. With `answers`, a row must have one."""
    problems = []
    for file in files:
        found = [_problem(row, Path(file).stem, data, answers) for row in read_rows(Path(file), data.prompt_column)]
        if not found:
            raise UserError(f"{file} has no rows.")
        problems += found
    return problems


def _problem(row: Row, file_name: str, data: Data, answers: bool) -> Problem:
    messages = _messages(row, data)
    prompt = row.get(data.prompt_column)
    is_text = isinstance(prompt, str) and not _MESSAGES_AS_TEXT.match(prompt.strip())
    source = str(row.get("data_source") or file_name)
    # verl keeps the answer in a column named reward_model.
    verl_reward = row.get("reward_model")
    if isinstance(verl_reward, dict) and "answer_column" not in data.model_fields_set:
        ground_truth = verl_reward.get("ground_truth")
        if answers and ground_truth is None:
            raise UserError(f"{row.where} has no reward_model.ground_truth.")
        return Problem(messages, ground_truth, source, row.get("extra_info") or {}, row.where, is_text)

    answer = None
    if answers and data.answer_column:
        answer = _answer(row, data.answer_column)
    used = [row.column(name) for name in (data.prompt_column, data.answer_column, "data_source", "extra_info")]
    others = {name: cell for name, cell in row.cells.items() if name not in used}
    return Problem(messages, answer, source, row.get("extra_info") or others, row.where, is_text)


def _cell(row: Row, name: str, setting: str) -> Any:
    """A cell that must be there and filled. `setting` is the config key that names its column."""
    column = row.column(name)
    if column is None:
        raise UserError(f"{row.where} has no column {name}, only {', '.join(row.cells)}; see data.{setting}.")
    cell = row.cells[column]
    if isinstance(cell, str):
        cell = cell.strip()
    is_nan = cell != cell  # pandas writes a missing value as NaN.
    if is_nan or cell in (None, "", []):
        raise UserError(f"{row.where} has an empty {name}.")
    return cell


def _messages(row: Row, data: Data) -> Messages:
    prompt = _cell(row, data.prompt_column, "prompt_column")
    messages = _text_as_messages(prompt, row) if isinstance(prompt, str) else prompt
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise UserError(f"{row.where}: {data.prompt_column} must be text, or a list of messages with role and content.")
    messages = [_clean(message, row) for message in messages]
    if data.system_prompt is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": data.system_prompt}, *messages]
    messages[-1]["content"] += data.prompt_suffix
    return messages


def _text_as_messages(text: str, row: Row) -> Any:
    """A CSV cell can hold chat messages only as text, which must not become the user's words."""
    if not _MESSAGES_AS_TEXT.match(text):
        return [{"role": "user", "content": text}]
    try:
        return json.loads(text)
    except ValueError:
        raise UserError(
            f"{row.where} has chat messages that are not JSON; save the data as JSONL or parquet."
        ) from None


def _clean(message: dict[str, Any], row: Row) -> dict[str, Any]:
    """A checked copy of a message, with its role in lower case."""
    role = message["role"].strip().lower()
    if role not in ROLES:  # Some chat templates leave out such a message without a word.
        raise UserError(f"{row.where} has the role {message['role']!r}; use one of {', '.join(ROLES)}.")
    if re.search(r"[\ud800-\udfff]", message["content"]):
        raise UserError(f"{row.where} has half of a Unicode surrogate pair, as text that was cut short may; remove it.")
    # Parquet gives each message the keys of all the others, and templates test whether a key is there.
    return {key: value for key, value in message.items() if value is not None} | {"role": role}


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _answer(row: Row, column: str) -> Any:
    """A number becomes the same text in every format, so 42, 42.0 and "42" are one answer."""
    answer = _cell(row, column, "answer_column")
    if isinstance(answer, list | dict | bool):
        return answer
    text = str(answer)
    if row.semicolons:
        text = _with_decimal_point(text, row)
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def _with_decimal_point(text: str, row: Row) -> str:
    """A number such as 1.200,75 becomes 1200.75. Other text stays as it is."""
    is_ambiguous = re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", text)
    if is_ambiguous:
        raise UserError(
            f"{row.where}: {text} may have a decimal mark or a thousands separator; "
            "write it without the separator, or with a fourth decimal."
        )
    thousands_separator = r"[.\u00a0\u202f]"
    whole_part = rf"\d+|[1-9]\d{{0,2}}({thousands_separator}\d{{3}})+"
    if not re.fullmatch(rf"[-+]?({whole_part})(,\d+)?", text):
        return text
    return re.sub(thousands_separator, "", text).replace(",", ".")
