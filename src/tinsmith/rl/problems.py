"""From rows to problems: a conversation to continue, and what the reward needs to judge the reply."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tinsmith.errors import UserError
from tinsmith.rl.config import Data
from tinsmith.rl.tables import Row, read_rows

Messages = list[dict[str, Any]]
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


@dataclass(frozen=True)
class Problem:
    messages: Messages
    ground_truth: Any = None
    data_source: str = ""
    extra_info: Any = None
    where: str = field(default="", compare=False)


def read_problems(files: Sequence[str], data: Data, *, answers: bool) -> list[Problem]:
    problems = []
    for file in files:
        found = [_problem(row, Path(file).stem, data, answers) for row in read_rows(Path(file), data.prompt_column)]
        if not found:
            raise UserError(f"{file} has no rows.")
        problems += found
    return problems


def _problem(row: Row, file_name: str, data: Data, answers: bool) -> Problem:
    messages = _messages(row, data)
    source = str(row.get("data_source") or file_name)
    if isinstance(judge := row.get("reward_model"), dict) and "answer_column" not in data.model_fields_set:
        if answers and judge.get("ground_truth") is None:
            raise UserError(f"{row.where} has no reward_model.ground_truth.")
        return Problem(messages, judge.get("ground_truth"), source, row.get("extra_info") or {}, row.where)
    answer = _answer(row, data.answer_column) if answers and data.answer_column else None
    used = [row.column(name) for name in (data.prompt_column, data.answer_column, "data_source", "extra_info")]
    others = {name: cell for name, cell in row.cells.items() if name not in used}
    return Problem(messages, answer, source, row.get("extra_info") or others, row.where)


def _cell(row: Row, name: str, setting: str) -> Any:
    column = row.column(name)
    if column is None:
        raise UserError(f"{row.where} has no column {name}, only {', '.join(row.cells)}; see data.{setting}.")
    cell = row.cells[column]
    cell = cell.strip() if isinstance(cell, str) else cell
    if cell in (None, "", []) or cell != cell:  # pandas writes a missing value as NaN.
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
    return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + data.prompt_suffix}]


def _text_as_messages(text: str, row: Row) -> Any:
    """A CSV cell can hold chat messages only as text, which must not become the user's words."""
    if not re.match(r"""\[\s*\{\s*["'](role|content)["']\s*:""", text):
        return [{"role": "user", "content": text}]
    try:
        return json.loads(text)
    except ValueError:
        raise UserError(
            f"{row.where} has chat messages that are not JSON; save the data as JSONL or parquet."
        ) from None


def _clean(message: dict[str, Any], row: Row) -> dict[str, Any]:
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
    if row.semicolons and re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", text):
        raise UserError(
            f"{row.where}: {text} may have a decimal mark or a thousands separator; "
            "write it without the separator, or with a fourth decimal."
        )
    if row.semicolons and re.fullmatch(r"[-+]?(\d+|[1-9]\d{0,2}([.\u00a0\u202f]\d{3})+)(,\d+)?", text):
        text = re.sub(r"[.\u00a0\u202f]", "", text).replace(",", ".")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)
