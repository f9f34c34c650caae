import ast
import gc
from importlib.util import resolve_name

import pytest

from tests.support.scripts import ROOT

LAYERS = ["_base", "_policy", "_core", "_runtime", "_shell"]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    gc.collect()  # On 3.11, a finaliser that logs a traceback breaks an `ast.parse` that it interrupts.
    imported = set()
    for path in (ROOT / "taskqueue" / layer).rglob("*.py"):
        package = ".".join(path.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported.add(resolve_name("." * node.level + (node.module or ""), package))
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
    ours = {name.split(".")[1] for name in imported if name.startswith("taskqueue")}
    assert ours <= set(LAYERS[: LAYERS.index(layer) + 1])
    assert layer not in ("_policy", "_core") or not imported & {"time", "asyncio", "socket"}
