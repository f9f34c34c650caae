import ast
import gc
from importlib.util import resolve_name

import pytest

from tests.support.scripts import ROOT


@pytest.mark.parametrize("package", ["_scheduling", "_limits"])
def test_the_pure_packages_use_no_clock_loop_or_socket(package):
    gc.collect()  # On 3.11, a finaliser that logs a traceback breaks an `ast.parse` that it interrupts.
    imported = set()
    for path in (ROOT / "taskqueue" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported.add(resolve_name("." * node.level + (node.module or ""), f"taskqueue.{package}"))
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
    assert imported and not imported & {"time", "asyncio", "socket"}
