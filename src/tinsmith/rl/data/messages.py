"""Chat messages in a cell of the data: as OpenAI or ShareGPT write them, as a list or as JSON text."""

import json
import re
from typing import Any

from tinsmith.errors import UserError
from tinsmith.rl.tables import Row

Messages = list[dict[str, Any]]
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function_response"], "tool"),
}
_KEY_PAIRS = [("role", "content"), ("from", "value")]
_WRAPPERS = ("messages", "conversations")


def is_blank(cell: Any) -> bool:
    is_nan = cell != cell  # pandas writes a missing value as NaN.
    return is_nan or cell is None or cell == [] or (isinstance(cell, str) and not cell.strip())


def is_chat_text(text: str) -> bool:
    """Whether text is chat messages written out, as a CSV cell must hold them. They are not a person's words."""
    if not re.match(r"""\s*(\[\s*)?\{\s*["']""", text):
        return False
    keys = set(re.findall(r"""["'](\w+)["']\s*:""", text))
    starts_as_messages = re.match(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", text)
    return bool(starts_as_messages) or any(keys.issuperset(pair) for pair in _KEY_PAIRS)


def read_messages(cell: Any, row: Row, column: str, text_role: str = "user") -> Messages:
    """Checked copies of a cell's messages. Plain text is one message, of `text_role`."""
    if isinstance(cell, str):
        cell = _parse(cell, row) if is_chat_text(cell) else [{"role": text_role, "content": cell}]
    if isinstance(cell, dict):
        cell = next((cell[key] for key in _WRAPPERS if key in cell), [cell])
    invalid = UserError(f"{row.where}: {column} must be text, or a list of messages with role and content.")
    if not isinstance(cell, list) or not cell:
        raise invalid
    messages = []
    for entry in cell:
        # Parquet files that `datasets` has written may hold each message as JSON.
        given = _parse(entry, row) if isinstance(entry, str) and is_chat_text(entry) else entry
        message = _message(given, row) if isinstance(given, dict) else None
        if message is None:
            raise invalid
        messages.append(message)
    return messages


def _parse(text: str, row: Row) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise UserError(
            f"{row.where} has chat messages that are not JSON; save the data as JSONL or parquet."
        ) from None


def _message(given: dict[str, Any], row: Row) -> dict[str, Any] | None:
    """The message in OpenAI's form, with its role in lower case and text as its content. `None` if it is none."""
    # Parquet gives each message the keys of all the others, and templates test whether a key is there.
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and isinstance(message.get("from"), str):
        message = _from_sharegpt(message, row)
    content = message.get("content")
    if content is None and (message.get("tool_calls") or message.get("function_call")):
        content = ""
    if isinstance(content, list):
        content = _joined_parts(content, row)
    if not isinstance(message.get("role"), str) or not isinstance(content, str):
        return None
    role = message["role"].strip().lower()
    if role not in ROLES:  # Some chat templates leave out such a message without a word.
        raise UserError(f"{row.where} has the role {message['role']!r}; use one of {', '.join(ROLES)}.")
    if re.search(r"[\ud800-\udfff]", content):
        raise UserError(f"{row.where} has half of a Unicode surrogate pair, as text that was cut short may; remove it.")
    return message | {"role": role, "content": content}


def _from_sharegpt(turn: dict[str, Any], row: Row) -> dict[str, Any]:
    speaker = turn["from"].strip().lower()
    message = {key: value for key, value in turn.items() if key not in ("from", "value")}
    message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
    if speaker != "function_call":
        return message | {"content": turn.get("value")}
    calls = turn.get("value")
    if isinstance(calls, str):
        calls = _parse(calls, row)
    return message | {"tool_calls": calls if isinstance(calls, list) else [calls]}


def _joined_parts(parts: list[Any], row: Row) -> str:
    texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"{row.where} has a message with an image or another part that is not text.")
    return "".join(map(str, texts))
