"""Compiling each new grammar once in a child process, which is ended if that takes too long.

So a bad schema is refused before anything is sampled, and the worker only ever compiles what is known to be quick.
"""

import signal
from pathlib import Path

import xxhash

from tinsmith.api.codec_process import CodecProcess
from tinsmith.errors import UserError
from tinsmith.protocol.grammars import compile_grammar, token_trie
from tinsmith.protocol.sampling import Grammar
from tinsmith.protocol.wire import limits

REMEMBERED_GRAMMARS = 4096


class GrammarCheck:
    """Refuses the grammars that cannot be compiled, and remembers those that can."""

    def __init__(self) -> None:
        self._process = CodecProcess()
        self._passed: dict[tuple[Path, bytes], None] = {}
        """By the model's folder and the grammar's hash, the oldest first."""

    async def require(self, owner: str, folder: Path, grammar: Grammar) -> None:
        key = folder, xxhash.xxh3_128_digest(grammar.lark.encode())
        if key in self._passed:
            return
        seconds = limits.GRAMMAR_SECONDS
        try:
            problem = await self._process.run(owner, _problem_with, folder, grammar, seconds)
        except UserError:  # The process has ended, for want of time or of memory.
            problem = f"{grammar.option} has a schema that is too complex to compile in {seconds} s; simplify it."
        if problem:
            raise UserError(problem)
        self._passed[key] = None
        if len(self._passed) > REMEMBERED_GRAMMARS:
            del self._passed[next(iter(self._passed))]

    def close(self) -> None:
        self._process.close()


def _problem_with(folder: Path, grammar: Grammar, seconds: float) -> str | None:
    """Runs in the child. The timer counts processor time, so load does not matter, and its signal ends the process."""
    try:
        token_trie(folder, grammar.vocab_size, grammar.end_tokens)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        compile_grammar(folder, grammar)
    except UserError as error:
        return str(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return None
