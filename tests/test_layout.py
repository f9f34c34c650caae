"""The rules that keep the package easy to change."""

import ast
import gc
import graphlib
import re
import subprocess
import sys
from importlib.util import resolve_name

import pytest

from tests.support.scripts import ROOT

SERVER_WORDS = re.compile("host|part(y|ies)|credential|endpoint|probe|patience")
MOST_STATEMENTS_IN_THE_CORE = 4800
PLAIN_PROGRAM = """
import sys, taskqueue
with taskqueue.TaskQueue(2) as queue:
    queue.add(int).result()
print(*sys.modules)
"""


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


def test_no_modules_import_each_other(modules):
    graph = {name: set(imports_of(name, modules)) & modules.keys() for name in modules}
    assert graph["taskqueue._engine.engine"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("package", ["_scheduling", "_limits"])
def test_the_pure_packages_use_no_clock_loop_or_socket(modules, package):
    imported = {it for name in modules if f".{package}." in name for it in imports_of(name, modules)}
    assert imported and not imported & {"time", "asyncio", "socket"}


def test_no_folders_import_each_other(modules):
    graph = {}
    for name in modules:
        folder = name.split(".")[1]
        imported = {it.split(".")[1] for it in imports_of(name, modules) if it in modules}
        graph.setdefault(folder, set()).update(imported - {folder})
    assert "_scheduling" in graph["_servers"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.fixture(scope="module")
def core(modules):
    """The syntax trees of all that a program loads if it only adds a task."""
    loaded = subprocess.check_output([sys.executable, "-c", PLAIN_PROGRAM], cwd=ROOT, text=True).split()
    return {name: tree for name, tree in modules.items() if name.removesuffix(".__init__") in loaded}


def test_the_core_is_small(core):
    def is_statement(node):
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        return isinstance(node, ast.stmt) and not is_docstring and not is_import

    assert "taskqueue._scheduling.scheduler" in core
    count = sum(is_statement(node) for tree in core.values() for node in ast.walk(tree))
    assert count <= MOST_STATEMENTS_IN_THE_CORE


def server_words_in(tree):
    fields = ("id", "attr", "arg", "name")
    names = [getattr(node, field, None) for node in ast.walk(tree) for field in fields]
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", " ".join(name for name in names if isinstance(name, str)))
    return {word for word in words if SERVER_WORDS.match(word.lower())}


def test_the_core_names_no_server(core, modules):
    assert server_words_in(modules["taskqueue._servers.server"])
    assert {name: words for name, tree in core.items() if (words := server_words_in(tree))} == {}


def test_a_server_knows_no_tasks(modules):
    for name in ("server", "account", "backend", "breaker", "hold", "patience", "call", "quotas"):
        imported = " ".join(imports_of(f"taskqueue._servers.{name}", modules))
        assert not re.search(r"\._(scheduling|engine|runners|api|streams)\.", imported), name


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
