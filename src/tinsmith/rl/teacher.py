"""The teacher of distillation: checking that it can read the student's tokens, and reaching it."""

from contextlib import ExitStack
from pathlib import Path

from tokenizers import Tokenizer

from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.rl.config.reinforcement import Config
from tinsmith.rl.frozen import Frozen
from tinsmith.rl.revisions import Revisions
from tinsmith.rl.servers import Connection, open_server, pin
from tinsmith.rl.starting import START_FOLDER, TINKER, bring_weights
from tinsmith.weights.base_model import fetch_model


class TeacherSource:
    """Where the teacher comes from. With `teacher.model` it has a server of its own, and else shares the student's."""

    def __init__(self, config: Config, revisions: Revisions, student_folder: Path) -> None:
        self._settings = config.teacher
        self._model = config.teacher.model or config.model
        self._server: Connection | None = None
        self._start_folder = config.output_dir / START_FOLDER
        self.folder = student_folder
        _check_checkpoint(config)
        if config.teacher.model:
            self._commit = revisions.resolve(self._model, config.teacher.revision)
            self.folder = fetch_model(self._model, weights=False, revision=self._commit)
            _check_tokens(self._model, self.folder, student_folder)

    def open_server(self, stack: ExitStack) -> None:
        if self._settings.model:
            self._server = stack.enter_context(open_server(self._model, self._settings.server, None, pin(self._commit)))

    def open(self, students_server: Connection) -> Frozen:
        if self._server is None and self._start_folder.exists():
            raise UserError(
                "start_from has trained all the weights, so this run's server lacks the base model of "
                "teacher.checkpoint; name that as teacher.model."
            )
        server = self._server or students_server
        checkpoint = self._settings.checkpoint
        path = bring_weights(checkpoint, server, self._model) if checkpoint else None
        return Frozen(server.service, self._model, path)


def _check_checkpoint(config: Config) -> None:
    checkpoint = config.teacher.checkpoint
    if checkpoint is None:
        return
    if not checkpoint.startswith(TINKER):
        if not Path(checkpoint).is_dir():
            raise UserError(f"teacher.checkpoint must be a folder or a tinker:// path, and {checkpoint} is neither.")
        return
    server = config.teacher.server if config.teacher.model else config.server
    if not server.url:
        key = "teacher.server.url" if config.teacher.model else "server.url"
        raise UserError(
            f"A server that is started for this run does not have {checkpoint}; "
            f"give that of the server that has it as {key}, or its run's output_dir as teacher.checkpoint."
        )


def _check_tokens(model: str, folder: Path, student_folder: Path) -> None:
    """The teacher scores the student's very tokens, so each must mean the same to it."""
    if read_description(folder).classifier:
        raise UserError(f"teacher.model must be a language model, and {model} is a classifier.")
    teachers = _vocabulary(folder)
    for word, token in sorted(_vocabulary(student_folder).items(), key=lambda entry: entry[1]):
        if teachers.get(word) != token:
            raise UserError(
                f"teacher.model must have the student's tokenizer, but {word!r} is not token {token} in {model}."
            )


def _vocabulary(folder: Path) -> dict[str, int]:
    try:
        return dict(Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab())
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"The tokenizer.json in {folder} cannot be read: {error}.") from None
