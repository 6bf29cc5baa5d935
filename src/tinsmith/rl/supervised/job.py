"""Preparing an SFT or DPO run: reading and encoding its rows, and holding some of them out."""

from contextlib import ExitStack

import numpy as np
from rich.console import Console

from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.rl.algorithm import Algorithm, Plan
from tinsmith.rl.checkpoints import State
from tinsmith.rl.config.supervised import DpoConfig, SftConfig
from tinsmith.rl.data.examples import Encoding, Examples
from tinsmith.rl.data.rows import Rows
from tinsmith.rl.prompts import Chat, generator
from tinsmith.rl.revisions import Revisions
from tinsmith.rl.servers import Connection
from tinsmith.rl.supervised.batches import Example, ExampleSets
from tinsmith.rl.supervised.chats import key_columns, read_chat, read_pair
from tinsmith.rl.supervised.dpo import DpoTrainer
from tinsmith.rl.supervised.masks import Masker
from tinsmith.rl.supervised.sft import SftTrainer
from tinsmith.rl.tables import Row
from tinsmith.weights.tokenizer import Tokenizer

HELD_OUT_SHARE = 20
MOST_HELD_OUT = 500
"""Unless the config says otherwise, one row in `HELD_OUT_SHARE` is held out, up to this many."""
SHOWN_CHARACTERS = 200


class SupervisedJob:
    """An SFT or DPO run whose config and data have been checked."""

    def __init__(self, config: SftConfig | DpoConfig, revisions: Revisions, console: Console) -> None:
        self._config = config
        self._console = console
        self._notices: set[str] = set()
        data = config.data
        chat = Chat(config.model, data.chat_template, revision=revisions.resolve(config.model, config.revision))
        tokenizer = Tokenizer(chat.folder, data.chat_template)
        self._masker = Masker(tokenizer, chat.stop_tokens, data.chat_template_kwargs, self._notify)

        max_tokens = min(data.max_tokens, read_description(chat.folder).context_length)
        train, all_validation = self._read(max_tokens)
        self._examples = ExampleSets(train, all_validation[: config.validation.max_rows])
        overlong = train.overlong + all_validation.overlong
        held_out = "validation" if data.validation else "held-out"
        counts = (
            f"{len(train)} training and {len(self._examples.validation)} {held_out} rows; "
            f"{overlong} left out for having over {max_tokens} tokens."
        )
        self.plan = Plan(
            summary="\n".join([counts, *train.notes, *all_validation.notes, self._show(train[0])]),
            metrics={"data/train_rows": len(train), "data/overlong_rows": overlong},
            identity={"update.batch_size": config.update.batch_size, "set of training rows": train.fingerprint},
            steps_per_epoch=self._examples.steps_per_epoch(config),
        )

    def open_other_servers(self, stack: ExitStack) -> None:
        """There are none."""

    def start(self, server: Connection, state: State, steps: int) -> Algorithm:
        config = self._config.model_copy(update={"steps": steps})
        if isinstance(config, SftConfig):
            return SftTrainer(config, self._examples, server.service, state)
        return DpoTrainer(config, self._examples, server.service, state)

    def _read(self, max_tokens: int) -> tuple[Examples[Example], Examples[Example]]:
        """The examples for training and for validation."""
        data = self._config.data
        limit = "data.max_tokens" if max_tokens == data.max_tokens else "the model's context"
        encoding = Encoding(self._encode, _sequences, max_tokens, limit, "chat")
        rows = Rows(data.train, key_columns(data))
        if data.validation:
            return Examples(rows, encoding, data), Examples(Rows(data.validation, key_columns(data)), encoding, data)
        count = min(len(rows) // HELD_OUT_SHARE, MOST_HELD_OUT) if data.held_out is None else data.held_out
        if count >= len(rows):
            raise UserError(f"data.held_out must be below the {len(rows)} rows of data.train.")
        # The choice does not depend on the seed, so that runs with different seeds can be compared.
        is_held_out = np.zeros(len(rows), bool)
        is_held_out[generator(0, "held out", 0).choice(len(rows), count, replace=False)] = True
        train = Examples(rows, encoding, data, np.flatnonzero(~is_held_out))
        return train, Examples(rows, encoding, data, np.flatnonzero(is_held_out), may_be_empty=True)

    def _encode(self, row: Row) -> Example:
        config = self._config
        if isinstance(config, SftConfig):
            chats = [read_chat(row, config.data, self._notify)]
        else:
            chats = list(read_pair(row, config.data, self._notify))
        try:
            return tuple(map(self._masker.encode, chats))
        except UserError as error:
            raise UserError(f"{row.where}: {error}") from None

    def _show(self, example: Example) -> str:
        text = "".join(map(self._masker.describe, example[0]))
        ending = "..." if len(text) > SHOWN_CHARACTERS else ""
        return f"In the first row, the loss falls on {text[:SHOWN_CHARACTERS]!r}{ending}"

    def _notify(self, notice: str) -> None:
        if notice not in self._notices:
            self._notices.add(notice)
            self._console.print(notice)


def _sequences(example: Example) -> list[list[int]]:
    return [sequence.tokens for chat in example for sequence in chat]
