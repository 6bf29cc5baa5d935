"""The public names of the package, with their parameters. Run with the first release, it writes their list:

    PYTHONPATH=../release/src python -m tests.released.public_api

A line is `module`, `module:Name` or `module:Class.member`. What can be called is followed by its parameters, where
`=` marks one that has a default.
"""

import ast
import functools
import importlib
import inspect
import os
import sys
from pathlib import Path

import tinsmith
from tests.released.fixtures import DATA

LIST = DATA / "public_api.txt"
SOURCE = Path(tinsmith.__file__).parent
RE_EXPORTS = ["tinsmith.engine:Engine", "tinsmith.engine:EngineSettings"]
PROGRAMS = ("__main__", "migrations", "extension")
"""Files that are run by Python, Alembic or vLLM, and cannot be imported by themselves."""


def source_files():
    """By the name of their module."""
    files = {}
    for path in sorted(SOURCE.rglob("*.py")):
        parts = path.relative_to(SOURCE.parent).with_suffix("").parts
        files[".".join(parts).removesuffix(".__init__")] = path
    return files


def is_program(module_name):
    return any(part in PROGRAMS for part in module_name.split("."))


def names_in(path):
    names = [name for statement in ast.parse(path.read_text()).body for name in _defined_by(statement)]
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def parameters(value):
    """Such as `["a", "b=", "*", "c="]`, or `None` for what is not a function or constructor of the package's own."""
    function = value
    if inspect.isclass(value):
        function = value.__new__ if issubclass(value, tuple) else value.__init__
    if not (inspect.isfunction(inspect.unwrap(function)) or inspect.ismethod(function)):
        return None
    if not value.__module__.startswith("tinsmith") or getattr(value, "_is_protocol", False):
        return None
    if getattr(value, "model_config", {}).get("defer_build"):
        return ["**"]  # pydantic gives it a signature only at its first use. Its fields are listed as members.
    found = []
    for parameter in inspect.signature(value).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            found.append("**")
        elif parameter.kind is parameter.VAR_POSITIONAL:
            found += ["...", "*"]
        else:
            if parameter.kind is parameter.KEYWORD_ONLY and "*" not in found:
                found.append("*")
            found.append(parameter.name + ("" if parameter.default is parameter.empty else "="))
    return found


@functools.cache
def members(kind):
    """The public methods, fields and attributes of `self` that a class has from the package's own classes."""
    names = set()
    for base in kind.__mro__:
        if not base.__module__.startswith("tinsmith"):
            continue
        names |= set(inspect.get_annotations(base))
        for node in _class_bodies(base.__module__).get(base.__name__, []):
            names |= set(_defined_by(node)) | set(_set_on_self(node))
    return {name for name in names if not name.startswith("_")}


@functools.cache
def _class_bodies(module):
    tree = ast.parse(Path(sys.modules[module].__file__).read_text())
    return {node.name: node.body for node in tree.body if isinstance(node, ast.ClassDef)}


def _defined_by(statement):
    match statement:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.AnnAssign(target=ast.Name(id=name)):
            return [name]
        case ast.Assign(targets=targets):
            return [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
    return []


def _set_on_self(method):
    for node in ast.walk(method):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def _line(name, value):
    found = parameters(value)
    return name if found is None else f"{name}({', '.join(found)})"


def _lines():
    yield from RE_EXPORTS
    for module_name, path in source_files().items():
        yield module_name
        if is_program(module_name):
            yield from (f"{module_name}:{name}" for name in names_in(path))
            continue
        module = importlib.import_module(module_name)
        for name in names_in(path):
            value = getattr(module, name)
            yield _line(f"{module_name}:{name}", value)
            if inspect.isclass(value) and value.__module__ == module_name:
                for member in sorted(members(value)):
                    yield _line(f"{module_name}:{name}.{member}", getattr(value, member, None))


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    importlib.import_module("tinsmith.backends.megatron").import_megatron()
    LIST.write_text("".join(f"{line}\n" for line in _lines()))
