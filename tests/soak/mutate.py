"""Checks that the tests can fail: breaks the code in one small way at a time, and lists what goes unnoticed.

A first run, with nothing broken, records which tests reach each line. A break is then given only those.

python -m tests.soak.mutate [--count N] [--seed N]
"""

import argparse
import ast
import contextlib
import copy
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import coverage

from tests.support.scripts import ROOT

SCHEDULING = "admission deadlock gates line loans scheduler short_cut stall"
SERVERS = "account backend backpressure breaker delay doubt hold patience probes scheduler server"
TARGETS = [
    *(f"_scheduling/{name}" for name in SCHEDULING.split()),
    *(f"_servers/{name}" for name in SERVERS.split()),
    *("_limits/pacer", "_limits/window", "_api/slot", "_engine/caller", "_engine/task"),
]
# Those that are quickest to notice a break come first.
TESTS = ["scheduling/test_states.py", "runners/test_blocks.py", "test_events.py", "http/test_parties.py"]
TESTS += ["limits/test_rate.py", "http/test_attach_costs.py", "http/test_attach_details.py", "scheduling"]
TESTS += ["limits/test_adaptive.py", "runners/test_asyncio.py", "runners/test_executor_contract.py"]
TESTS += [
    f"http/test_{name}.py" for name in ("queue", "trouble", "tasks_and_requests", "attach", "any_trouble")
]
TESTS += [f"streams/test_{name}.py" for name in ("streams", "read_ahead", "ctrl_c")]
TESTS += ["safety", "http/test_sick_servers.py"]
PYTEST = ["-m", "pytest", "-qx", "--timeout=60", "--timeout-method=thread"]
PASSED = re.compile(r"\d+ passed(, \d+ (skipped|warnings?))* in ")
VERDICT = re.compile(rf"{PASSED.pattern}|(FAILED|ERROR) tests/|.*\+ Timeout \+")
SWAPS = {
    ast.Lt: ast.LtE,
    ast.Gt: ast.GtE,
    ast.Add: ast.Sub,
    ast.And: ast.Or,
    ast.Is: ast.IsNot,
    ast.Eq: ast.NotEq,
}
SWAPS |= {after: before for before, after in SWAPS.items()}


class Mutant(NamedTuple):
    path: str
    lines: range
    change: str
    source: str


def broken(node):
    """A wrong version of this node, if there is an obvious one."""
    wrong = copy.copy(node)
    if isinstance(node, ast.Compare) and type(node.ops[0]) in SWAPS:
        wrong.ops = [SWAPS[type(node.ops[0])](), *node.ops[1:]]
    elif isinstance(node, ast.BinOp | ast.BoolOp | ast.AugAssign) and type(node.op) in SWAPS:
        wrong.op = SWAPS[type(node.op)]()
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        wrong = node.operand
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        wrong = ast.Pass()
    else:
        return None
    return wrong


def mutants(path):
    source = (ROOT / path).read_text()
    lines = source.splitlines(keepends=True)
    for node in ast.walk(ast.parse(source)):
        if wrong := broken(node):
            text = ast.unparse(wrong) if isinstance(wrong, ast.stmt) else f"({ast.unparse(wrong)})"
            before = "".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
            after = lines[node.end_lineno - 1][node.end_col_offset :] + "".join(lines[node.end_lineno :])
            span = range(node.lineno, node.end_lineno + 1)
            yield Mutant(path, span, f"{ast.unparse(node)} -> {text}", before + text + after)


def copy_of_project(folder):
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__"), dirs_exist_ok=True)
    return Path(folder)


def record_reach(folder):
    """Run the tests with nothing broken, and note which of them run each line."""
    settings = folder / "reach.ini"
    settings.write_text("[run]\ndynamic_context = test_function\nrelative_files = true\ncore = ctrace\n")
    targets = ",".join(f"taskqueue/{target}.py" for target in TARGETS)
    recorder = ["-m", "coverage", "run", f"--rcfile={settings}", f"--include={targets}"]
    tests = [f"tests/{name}" for name in TESTS]
    if subprocess.run([sys.executable, *recorder, *PYTEST, *tests], cwd=folder).returncode:
        sys.exit("the tests fail with nothing broken")
    reach = coverage.CoverageData(folder / ".coverage")
    reach.read()
    return reach


def tests_that_reach(mutant, reach):
    by_line = reach.contexts_by_lineno(mutant.path)
    functions = {name.rpartition(".") for line in mutant.lines for name in by_line.get(line, ()) if name}
    tests = sorted(f"{module.replace('.', '/')}.py::{function}" for module, _, function in functions)
    in_order = [test for name in TESTS for test in tests if test.startswith(f"tests/{name}")]
    # No test is seen to reach a line that runs only on import, or only in a subprocess.
    return list(dict.fromkeys(in_order)) or [f"tests/{name}" for name in TESTS]


def is_noticed(mutant, tests):
    with tempfile.TemporaryDirectory() as folder:
        (copy_of_project(folder) / mutant.path).write_text(mutant.source)
        command = [sys.executable, *PYTEST, *tests]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=folder, start_new_session=True, **pipes) as run:
            # Stop at the verdict: a broken queue may well hang at exit.
            verdict = next(filter(VERDICT.match, run.stdout), None)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
    place = f"{mutant.path}:{mutant.lines[0]}: {mutant.change}"
    if verdict is None:
        raise RuntimeError(f"pytest gave no verdict on {place}")
    has_passed = PASSED.match(verdict)
    print(f"UNNOTICED {place}" if has_passed else f"noticed {place}\n    {verdict[:150].strip()}", flush=True)
    return not has_passed


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    every = [mutant for target in TARGETS for mutant in mutants(f"taskqueue/{target}.py")]
    chosen = random.Random(options.seed).sample(every, options.count)
    with tempfile.TemporaryDirectory() as folder:
        reach = record_reach(copy_of_project(folder))
        tests = [tests_that_reach(mutant, reach) for mutant in chosen]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        noticed = sum(pool.map(is_noticed, chosen, tests))
    print(f"{noticed} of {len(chosen)} breaks were noticed, drawn from {len(every)}")


if __name__ == "__main__":
    main()
