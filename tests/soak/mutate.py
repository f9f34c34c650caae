"""Checks that the tests can fail: breaks the code in one small way at a time, and lists what goes unnoticed.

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

from tests.support.scripts import ROOT

ADMISSION = "admission failures health holds loans parking parties patience probes refunds routing task_slots"
ADMISSION += " endpoints strays"
SCHEDULING = "scheduler jobs requests short_cut request_short_cut giving_way stall"
TARGETS = [
    *(f"_admission/{name}" for name in ADMISSION.split()),
    *(f"_scheduling/{name}" for name in SCHEDULING.split()),
    *("_limits/pacer", "_limits/window", "_safety/deadlock", "_api/slot", "_api/task"),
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
PASSED = re.compile(r"\d+ passed(, \d+ (skipped|warnings?))* in ")
SWAPS = {
    ast.Lt: ast.LtE,
    ast.Gt: ast.GtE,
    ast.Add: ast.Sub,
    ast.And: ast.Or,
    ast.Is: ast.IsNot,
    ast.Eq: ast.NotEq,
}
SWAPS |= {after: before for before, after in SWAPS.items()}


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
            yield path, f"{path}:{node.lineno}: {ast.unparse(node)} -> {text}", before + text + after


def is_noticed(path, description, source):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__"), dirs_exist_ok=True)
        Path(folder, path).write_text(source)
        command = [sys.executable, "-m", "pytest", "-qx", "--timeout=20", "--timeout-method=thread"]
        command += [f"tests/{name}" for name in TESTS]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=folder, start_new_session=True, **pipes) as tests:
            # Stop at the verdict: a broken queue may well hang at exit.
            verdict = next((line for line in tests.stdout if PASSED.match(line) or "FAIL" in line), "")
            with contextlib.suppress(ProcessLookupError):
                os.killpg(tests.pid, signal.SIGKILL)
    if PASSED.match(verdict):
        print("unnoticed:", description, flush=True)
    return not PASSED.match(verdict)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    every = [mutant for target in TARGETS for mutant in mutants(f"taskqueue/{target}.py")]
    chosen = random.Random(options.seed).sample(every, options.count)
    control = chosen[0][0], "no change, as it should be", (ROOT / chosen[0][0]).read_text()
    if is_noticed(*control):
        sys.exit("the tests fail with nothing broken")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        noticed = sum(pool.map(lambda mutant: is_noticed(*mutant), chosen))
    print(f"{noticed} of {len(chosen)} breaks were noticed, drawn from {len(every)}")


if __name__ == "__main__":
    main()
