"""The tokens that a chat template puts between two of the model's turns.

What the model sampled is never tokenised again: that could give other tokens, and some templates rewrite earlier turns.
So the chat is rendered with a mark in place of the last turn, and only what follows the mark is encoded.
"""

import uuid
from collections.abc import Sequence
from typing import Any

from tinsmith.errors import UserError
from tinsmith.rl.problems import Messages
from tinsmith.rl.prompts import Chat

_MARK = f"mark{uuid.uuid4().hex}"


def tokens_between(
    chat: Chat, messages: Messages, answer: Messages, sampled: Sequence[int], stop: Sequence[str] = ()
) -> list[int]:
    """What closes the model's turn, holds the `answer`, and opens its next turn.

    `messages` end with that turn, whose tokens were `sampled`. Neither its end token nor its `stop` string is repeated.
    """
    *earlier, turn = messages
    _, mark, text = chat.render([*earlier, _marked(turn), *answer]).partition(_MARK)
    if not mark:
        raise UserError("The chat template leaves out the assistant's turns, so it cannot hold an episode.")
    ended_turn = sampled[-1] in chat.stop_tokens
    if not ended_turn:
        written = chat.decode(list(sampled))
        text = text.removeprefix(next((string for string in stop if written.endswith(string)), ""))
    tokens = chat.tokenizer.encode(text, special=False)

    end = next((index for index, token in enumerate(tokens) if token in chat.stop_tokens), None)
    if "tool_calls" in turn:
        if end is None:
            raise UserError("The chat template ends a turn of tool calls with none of the model's end tokens.")
    elif end is None or chat.tokenizer.decode(tokens[:end]).strip():
        return tokens  # The template has no end token for the model's turn.
    return tokens[end + 1 :] if ended_turn else tokens[end:]


def _marked(turn: dict[str, Any]) -> dict[str, Any]:
    """Some templates take a tool's result only after a call, so the calls stay, and the last one holds the mark."""
    if "tool_calls" not in turn:
        return {"role": "assistant", "content": _MARK}
    *calls, last = turn["tool_calls"]
    marked = last | {"function": last["function"] | {"arguments": {"mark": _MARK}}}
    return {"role": "assistant", "content": "", "tool_calls": [*calls, marked]}
