"""From a chat to tokens, and which of them carry loss.

Each reply is learnt after the very prompt that the model gets when it is asked for that reply. Many templates write
a turn differently once another follows: Qwen3's drops its thinking. Such a chat becomes several sequences.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tinker

from tinsmith.errors import UserError
from tinsmith.rl.data.messages import Messages
from tinsmith.rl.supervised.chats import Conversation, Notify
from tinsmith.weights.tokenizer import Tokenizer

_TAG = "tinsmithpart"


@dataclass(frozen=True)
class MaskedSequence:
    """Tokens, and for each whether it carries loss."""

    tokens: list[int]
    mask: list[bool]

    @property
    def trained_count(self) -> int:
        return sum(self.mask)

    def datum(self, weight: float) -> tinker.Datum:
        """For the server's `cross_entropy`, which then gives `weight` times the trained tokens' summed loss."""
        inputs = {
            "target_tokens": np.array(self.tokens[1:], np.int64),
            "weights": np.array(self.mask[1:], np.float32) * np.float32(weight),
        }
        arrays = {name: tinker.TensorData.from_numpy(array) for name, array in inputs.items()}
        return tinker.Datum(tinker.ModelInput.from_ints(self.tokens[:-1]), arrays)

    def logprob(self, output: Mapping[str, tinker.TensorData]) -> float:
        """The sum over the trained tokens, from the server's output for `datum`."""
        return float(output["logprobs"].to_numpy()[np.array(self.mask[1:])].sum(dtype=np.float64))


class Masker:
    """Encodes chats in a model's template. `stop_tokens` are those at which a sampled reply ends."""

    def __init__(
        self, tokenizer: Tokenizer, stop_tokens: list[int], variables: Mapping[str, Any], notify: Notify
    ) -> None:
        self._tokenizer = tokenizer
        self._stop_tokens = stop_tokens
        self._variables = variables
        self._notify = notify

    def encode(self, chat: Conversation) -> list[MaskedSequence]:
        """As few sequences as the template allows. Each reply is trained on in exactly one."""
        self._check_tools(chat)
        sequences: list[MaskedSequence] = []
        for index in chat.trained:
            self._check_reply(chat, index)
            prompt, reply = self._encode_turn(chat, index)
            known: list[bool] = []
            if sequences and prompt[: len(sequences[-1].tokens)] == sequences[-1].tokens:
                known = sequences.pop().mask
            mask = known + [False] * (len(prompt) - len(known)) + [True] * len(reply)
            sequences.append(MaskedSequence(prompt + reply, mask))
        return sequences

    def describe(self, sequence: MaskedSequence) -> str:
        """The text of the tokens that carry loss."""
        return self._decode([token for token, trained in zip(sequence.tokens, sequence.mask, strict=True) if trained])

    def _encode_turn(self, chat: Conversation, index: int) -> tuple[list[int], list[int]]:
        """The tokens of the prompt for message `index`, and those that the model should go on with."""
        prompt_text = self._render(chat.messages[:index], chat.tools, reply_follows=True)
        whole_text = self._render(chat.messages[: index + 1], chat.tools)
        if not whole_text.startswith(prompt_text):
            whole_text = self._after_own_prompt(chat, index, prompt_text, whole_text)
        prompt = self._encode(prompt_text)
        whole = self._encode(whole_text)
        shared = _shared_length(prompt, whole)
        if shared < len(prompt) and whole_text.startswith(prompt_text):
            # One token spans the end of the prompt and the start of the reply, which sampling could never produce.
            apart = prompt + self._encode(whole_text[len(prompt_text) :])
            if self._decode(apart) == self._decode(whole):
                whole = apart
                shared = len(prompt)
        elif shared < len(prompt):
            # The prompt may begin the reply in a way of its own, as with an empty block of thinking.
            self._notify(
                "The template's prompt begins the assistant's turn in another way than some of the replies do. "
                "They are trained on as they are written; data.chat_template_kwargs may switch thinking on or off."
            )
        if shared == 0:
            raise UserError(f"The chat template writes nothing before message {index + 1}.")
        return whole[:shared], self._until_end_of_turn(whole[shared:])

    def _after_own_prompt(self, chat: Conversation, index: int, prompt_text: str, whole_text: str) -> str:
        """`whole_text`, with the earlier messages as the prompt has them. Qwen3 rewrites a followed reply."""
        history_length = _shared_length(prompt_text, self._render(chat.messages[:index], chat.tools))
        if whole_text.startswith(prompt_text[:history_length]):
            return whole_text
        reply_text = self._text_after_prompt(chat, index)
        if reply_text is not None:
            return prompt_text + reply_text
        header = prompt_text[history_length:]
        # Otherwise the last header is that of an earlier reply, or a part of this one's text.
        is_found = header and whole_text.count(header) == prompt_text.count(header)
        if not is_found:
            raise UserError(
                f"The chat template changes the prompt for message {index + 1} once that reply follows it; "
                "give one that does not as data.chat_template."
            )
        return prompt_text + whole_text.rpartition(header)[2]

    def _text_after_prompt(self, chat: Conversation, index: int) -> str | None:
        """What the template writes for a reply, found by a tag in the message before, unless it rewrites that too.

        gpt-oss's drops the thinking behind earlier calls, and writes one reply under several headers.
        """
        *earlier, last = chat.messages[:index]
        history = [*earlier, last | {"content": last["content"] + _TAG}]
        _, is_shown, prompt_ending = self._render(history, chat.tools, reply_follows=True).rpartition(_TAG)
        _, _, whole_ending = self._render([*history, chat.messages[index]], chat.tools).rpartition(_TAG)
        if is_shown and whole_ending.startswith(prompt_ending):
            return whole_ending.removeprefix(prompt_ending)
        return None

    def _until_end_of_turn(self, reply: list[int]) -> list[int]:
        """The model should stop there, and never writes what the template puts between turns."""
        ends = [place for place, token in enumerate(reply) if token in self._stop_tokens]
        if not ends:
            end_of_turn = self._tokenizer.end_of_turn
            if end_of_turn is None and not self._stop_tokens:
                raise UserError("The model has no token that ends a reply; set eos_token in its tokenizer_config.json.")
            token = self._stop_tokens[0] if end_of_turn is None else end_of_turn
            self._notify(f"The template ends no reply with a stop token, so {self._decode([token])} is added.")
            return [*reply, token]
        # Some templates end the turn, and then the whole text.
        while len(ends) > 1 and not self._decode(reply[ends[-2] + 1 : ends[-1]]).strip():
            ends.pop()
        return reply[: ends[-1] + 1]

    def _check_tools(self, chat: Conversation) -> None:
        """A template that knows no tools leaves them and their calls out without a word."""
        messages = chat.messages[: chat.trained[-1] + 1]
        tagged = []
        expected = {}
        for index, message in enumerate(messages):
            calls = []
            for number, call in enumerate(message.get("tool_calls", [])):
                tag = f"{_TAG}{index}x{number}x"
                expected[tag] = f"the call of {call['function']['name']} in message {index + 1}"
                calls.append(call | {"function": call["function"] | {"name": tag}})
            tagged.append(message | {"tool_calls": calls} if calls else message)
        if not expected and not chat.tools:
            return
        text = self._render(tagged, chat.tools)
        missing = [part for tag, part in expected.items() if tag not in text]
        if chat.tools and text == self._render(tagged, None):
            missing.append("the tools")
        if missing:
            raise UserError(f"The chat template leaves out {missing[0]}; give one with tools as data.chat_template.")

    def _check_reply(self, chat: Conversation, index: int) -> None:
        """Say so if the template drops a part of a reply. `Tokenizer.render` refuses to drop a whole message."""
        message = dict(chat.messages[index])
        expected = {}
        thinking = f"{_TAG}thinking"
        if message.get("reasoning_content"):
            message["reasoning_content"] = thinking
            expected[thinking] = "a reply's thinking"
        elif "</think>" in message["content"]:
            message["content"] = message["content"].replace("</think>", f"{thinking}</think>", 1)
            expected[thinking] = "a reply's thinking"
        if message.get("tool_calls") and chat.messages[index]["content"].strip():
            message["content"] += f"{_TAG}text"
            expected[f"{_TAG}text"] = "the text beside a tool call"
        if not expected:
            return
        text = self._render([*chat.messages[:index], message], chat.tools)
        for tag, part in expected.items():
            if tag not in text:
                self._notify(f"The chat template leaves out {part}, which is not learnt; see data.chat_template.")

    def _render(self, messages: Messages, tools: list[Any] | None, *, reply_follows: bool = False) -> str:
        variables = {**self._variables, "add_generation_prompt": reply_follows}
        if tools:
            variables["tools"] = tools
        return self._tokenizer.render(messages, variables)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, special=False)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens)


def _shared_length(left: Sequence[object], right: Sequence[object]) -> int:
    """That of their common beginning."""
    differences = (place for place, pair in enumerate(zip(left, right, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(left), len(right)))
