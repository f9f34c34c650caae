"""The rules that keep the package easy to change."""

import ast
import gc
import graphlib
from importlib.util import resolve_name

import pytest

from tests.support.scripts import ROOT

SCHEDULER = ("taskqueue._scheduling.", "taskqueue._admission.")


@pytest.fixture(scope="module")
def modules():
    """Each module's syntax tree, by name. A package's own module ends in `.__init__`."""
    gc.collect()  # On 3.11, a finaliser that logs a traceback breaks an `ast.parse` that it interrupts.
    paths = (ROOT / "taskqueue").rglob("*.py")
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text()) for path in paths
    }


def imports_of(name, modules):
    """Anywhere in the module, so those made only for types count too."""
    for node in ast.walk(modules[name]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
            for alias in node.names:
                candidates = (
                    f"{source}.{alias.name}",
                    f"{source}.{alias.name}.__init__",
                    f"{source}.__init__",
                )
                yield next((candidate for candidate in candidates if candidate in modules), source)


def written_attributes(tree):
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
    ]


def test_no_modules_import_each_other(modules):
    graph = {name: set(imports_of(name, modules)) & modules.keys() for name in modules}
    assert graph["taskqueue._engine.engine"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("package", ["_scheduling", "_admission", "_limits"])
def test_the_pure_packages_use_no_clock_loop_or_socket(modules, package):
    imported = {it for name in modules if f".{package}." in name for it in imports_of(name, modules)}
    assert imported and not imported & {"time", "asyncio", "socket"}


def test_nothing_outside_the_scheduler_writes_its_state(modules):
    """An object counts as the scheduler's if it is reached by one of the names that such objects go by."""
    names = {
        "scheduler",
        "job",
        "attempt",
        "gate",
        "admission",
        "ticket",
        "grant",
        "site",
        "lane",
        "runner",
        "counters",
        "loans",
    }
    mutators = {
        "add",
        "append",
        "clear",
        "discard",
        "extend",
        "pop",
        "popleft",
        "push",
        "remove",
        "set",
        "update",
    }
    owned = {
        node.attr
        for name, tree in modules.items()
        if name.startswith(SCHEDULER)
        for node in written_attributes(tree)
    }
    assert {"state", "running", "waiting", "succeeded", "timer", "parked"} <= owned
    # What the caller puts in a job, the list of calls for after unlocking, and a note that is only passed on.
    owned -= {"terms", "after_unlock", "guard"}
    owned -= {"jobs", "requests"}  # Their `add` is a command, not that of a set.

    offences = []
    for name, tree in modules.items():
        changed = written_attributes(tree)
        for node in ast.walk(tree):
            if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
                changed.append(node.value)
            elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in mutators:
                changed.append(node.func.value)
        for node in changed if not name.startswith(SCHEDULER) else ():
            *path, attribute = ast.unparse(node).split(".")
            is_a_runners_own = (
                path == ["self"] and "._runners." in name and attribute in ("running", "tickets")
            )
            if attribute in owned and (names & {part.strip("_") for part in path} or is_a_runners_own):
                offences.append(f"{name}:{node.lineno} {ast.unparse(node)}")
    assert offences == []


def test_only_one_module_uses_private_parts_of_python(modules):
    standard = {"asyncio", "concurrent", "sys", "threading"}
    private = {
        "_is_owned",
        "_log_destroy_pending",
        "_fut_waiter",
        "_scheduled",
        "_ready",
        "_waiters",
        "_condition",
    }
    users = set()
    for name, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[:2] != "__":
                root = ast.unparse(node).partition(".")[0]
                if root in standard or (node.attr in private and root != "self"):
                    users.add(name)
        if {"_thread", "dis", "opcode", "concurrent.futures._base"} & set(imports_of(name, modules)):
            users.add(name)
    # The journal reads compiled code where a function has no source.
    assert users == {"taskqueue._support.compat", "taskqueue._streams.journal.source"}
