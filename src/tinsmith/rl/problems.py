"""From rows to problems: a conversation to continue, and what the reward needs to judge the reply."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tinsmith.errors import UserError
from tinsmith.rl.config.reinforcement import Data
from tinsmith.rl.data.messages import Messages, is_blank, is_chat_text, read_messages
from tinsmith.rl.data.rows import Rows
from tinsmith.rl.tables import Row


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
    return [read_problem(row, data, answers=answers) for row in Rows(files, [data.prompt_column])]


def read_problem(row: Row, data: Data, *, answers: bool) -> Problem:
    messages = _messages(row, data)
    prompt = row.get(data.prompt_column)
    is_text = isinstance(prompt, str) and not is_chat_text(prompt)
    source = str(row.get("data_source") or row.source)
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
    if is_blank(cell):
        raise UserError(f"{row.where} has an empty {name}.")
    return cell.strip() if isinstance(cell, str) else cell


def _messages(row: Row, data: Data) -> Messages:
    prompt = _cell(row, data.prompt_column, "prompt_column")
    messages = read_messages(prompt, row, data.prompt_column)
    if messages[-1]["role"] == "assistant":
        raise UserError(
            f"{row.where} ends with the assistant's turn, so the prompt would hold its own answer; "
            'remove that turn, or learn from finished chats with algorithm = "sft".'
        )
    if data.system_prompt is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": data.system_prompt}, *messages]
    messages[-1]["content"] += data.prompt_suffix
    return messages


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
