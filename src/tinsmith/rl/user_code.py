"""Loading the user's Python files, and fitting our arguments to their functions."""

import importlib.machinery
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from tinsmith.errors import UserError


def load_module(file: Path, section: str) -> ModuleType:
    """Run the file that the config's `section` names."""
    loader = importlib.machinery.SourceFileLoader(f"tinsmith_user_{section}", str(file))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    if spec is None or not file.is_file():
        raise UserError(f"{section}.file must name a Python file, and {file} is none.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.append(str(file.parent))  # As a script would, it may import the files beside it.
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"{file} failed to load:\n{short_trace(error)}") from None
    return module


def short_trace(error: BaseException) -> str:
    return "".join(traceback.format_exception(error, limit=-3)).rstrip()


def wanted_arguments(function: Callable[..., Any], usual: Iterable[str], on_request: Iterable[str] = ()) -> list[str]:
    """The names that a function takes. `**kwargs` takes all the `usual` ones, and none of those `on_request`."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    wanted = [name for name in usual if takes_all or name in parameters]
    return wanted + [name for name in on_request if name in parameters]


def check_arguments(function: Callable[..., Any], names: Iterable[str], refusal: str) -> None:
    """Refuse a function that cannot be called with exactly these keywords."""
    try:
        inspect.signature(function).bind(**dict.fromkeys(names))
    except TypeError as error:
        raise UserError(f"{refusal}: {error}.") from None
