"""Every name of the release still imports, and can be called as it could then."""

import ast
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys

import pytest

from tests.released.public_api import LIST, is_program, members, names_in, parameters, source_files
from tinsmith.aliases import ALIASES
from tinsmith.backends.megatron import import_megatron

CHANGED = {
    # Each backend had a planner of its own. All now take a packed batch from `batching`.
    "backends.fsdp.trunk": "run_eagerly GraphedTrunk.run",
    "backends.jax.packing": "Batch",
    # These took all layers to be alike, or a tensor's role from its name. Blocks now list their tensors.
    "backends.megatron.modules": "Attention Packed Packed.rotation",
    "backends.megatron.stage": "Stage.local Stage.owns",
    "models.decoder": "Batch Batch.rotation Attention.arch",
    # The torch backends now share one tenant state, one cache of adapters and one memory plan.
    "backends.megatron.tenants": "Tenant.*",
    "backends.megatron.trainer": "MegatronTrainer",
    "models.full_model": "FullModel.step",
    "models.trained_adapter": "TrainedAdapter.* Residents.fit Residents.forget Residents.require",
    # The engine's parts are given what they need when they are built, and a request's state has a name.
    "engine.driver": "Driver Driver.activity",
    "engine.lane": "Job",
    "engine.sessions": "Sessions.list_samplers Sessions.on_end",
    "engine.training": "Training",
    "engine.worker": "Worker.on_loss",
    # The sequence cache holds the pages now, and a seat is called a slot.
    "samplers.builtin.admission": "Admission Group Group.pages",
    "samplers.builtin.seats": "Seats Seats.add Seats.advance Seats.extend Seats.out_of_room Seats.record Seats.remove",
    # The relay between ranks sends a typed call, and no longer a method's name.
    "worker.relay": "Invocation Invocation.arguments Invocation.method Invocation.target",
}
"""The exceptions: inner plumbing that no released page, example or benchmark builds or calls, and that is gone or
takes other arguments. `Class` stands for its constructor, `Class.*` for all of it, and `*` for the whole module."""
EXCEPTIONS = {f"tinsmith.{module}:{name}" for module, names in CHANGED.items() for name in names.split()}


def released():
    """Each name, with its parameters or `None`."""
    for line in LIST.read_text().splitlines():
        name, bracket, listed = line.removesuffix(")").partition("(")
        yield name, re.findall(r"[^, ]+", listed) if bracket else None


def fault_of(name, old_parameters):
    """What would now fail for a program that uses the name as it was released."""
    module_name, _, path = name.partition(":")
    if is_program(module_name):
        file = source_files().get(module_name)
        return None if file and path in ["", *names_in(file)] else "is gone"
    try:
        value = importlib.import_module(module_name)
    except ImportError as error:
        return f"is not importable: {error}"
    if not path:
        return None
    outer, _, member = path.partition(".")
    if not hasattr(value, outer):
        return "is gone"
    value = getattr(value, outer)
    if member:
        if not inspect.isclass(value):
            return "is gone, as its class is no class any more"
        if member not in dir(value) and member not in members(value):
            return "is gone"
        value = getattr(value, member, None)
    if old_parameters is None:
        return None
    new_parameters = parameters(value)
    if new_parameters is None or not accepts(new_parameters, with_new_keywords(value, old_parameters)):
        return f"took {old_parameters}, and takes {new_parameters}"
    return None


def with_new_keywords(value, old_parameters):
    """A constructor takes a renamed field under either name."""
    renames = ALIASES.members.get(value.__module__, [])
    now = {old: new for class_name, old, new in renames if class_name == value.__name__}
    return [re.sub(r"\w+", lambda word: now.get(word[0], word[0]), parameter) for parameter in old_parameters]


def accepts(new, old):
    """Whether every call that fits the `old` parameters fits the `new` ones."""
    old_order = by_position(old)
    same_order = by_position(new)[: len(old_order)] == old_order
    none_lost = all(parameter in new or f"{parameter}=" in new for parameter in old if parameter != "*")
    none_added = all(parameter in old for parameter in new if parameter.isidentifier())
    return same_order and none_lost and none_added


def by_position(listed):
    positional = listed[: listed.index("*")] if "*" in listed else listed
    return [parameter.removesuffix("=") for parameter in positional if parameter != "**"]


def exception_for(name):
    module_name, _, path = name.partition(":")
    class_name, _, _ = path.partition(".")
    entries = [name, f"{module_name}:{class_name}.*", f"{module_name}:*"]
    return next((entry for entry in entries if entry in EXCEPTIONS), None)


@pytest.fixture(scope="module")
def faults():
    import_megatron()
    found = {name: fault_of(name, old_parameters) for name, old_parameters in released()}
    return {name: fault for name, fault in found.items() if fault}


def test_every_released_name_is_used_as_before(faults):
    unexpected = [f"{name} {fault}" for name, fault in faults.items() if not exception_for(name)]
    assert not unexpected, "\n".join(unexpected)


def test_no_exception_is_listed_without_need(faults):
    unneeded = EXCEPTIONS - {exception_for(name) for name in faults}
    assert not unneeded, sorted(unneeded)


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("a b= * c=", True),
        ("a= b= d= * c= e=", True),
        ("a b= c=", True),
        ("b= a * c=", False),
        ("a b * c=", False),
        ("a x= * c=", False),
        ("a * b= c=", False),
        ("a b=", False),
        ("a b= * c= d", False),
    ],
)
def test_a_change_of_parameters_is_noticed(new, fits):
    assert accepts(new.split(), ["a", "b=", "*", "c="]) == fits


def test_no_alias_is_hidden_by_a_name_in_use():
    import_megatron()
    assert not set(ALIASES.modules) & set(source_files())
    for module_name, moved in ALIASES.names.items():
        for old, new in moved.items():
            assert getattr(importlib.import_module(module_name), old) is pkgutil.resolve_name(new), (module_name, old)
    for module_name, renames in ALIASES.members.items():
        for class_name, old, new in renames:
            declared = members(pkgutil.resolve_name(f"{module_name}:{class_name}"))
            assert new in declared and old not in declared, (module_name, class_name, old)


def test_the_package_itself_imports_through_no_alias():
    """mypy knows nothing of the aliases, so it finds any other use of an old name."""
    files = source_files()
    import_megatron()
    for path in files.values():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert all(one.name in files for one in node.names if one.name.startswith("tinsmith")), path
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("tinsmith"):
                assert node.module in files, f"{path} imports {node.module}"
                for name in {one.name for one in node.names} & set(ALIASES.names.get(node.module, ())):
                    assert f"{node.module}.{name}" not in ALIASES.modules, f"{path} imports {node.module}.{name}"
                    assert name in vars(importlib.import_module(node.module)), f"{path} imports {node.module}:{name}"


def test_the_table_imports_nothing_before_it_is_used():
    script = (
        "import sys, tinsmith; print(*sorted(name for name in sys.modules if 'tinsmith' in name or 'numpy' in name))"
    )
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert imported.split() == ["tinsmith", "tinsmith.aliases"]
