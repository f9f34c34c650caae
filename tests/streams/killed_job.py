"""A job that is killed with SIGKILL at random moments, and run again until it ends."""

import os
import random
import subprocess
import sys
import time
from collections import Counter
from typing import NamedTuple

from tests.support.scripts import ROOT

SLOTS = 8
_JOB = f"""
import asyncio, logging, os, random, sys, time
from taskqueue import TaskQueue

logging.disable()
style, count = sys.argv[1], int(sys.argv[2])
calls, output = (os.open(name, os.O_WRONLY | os.O_APPEND) for name in ("calls", "output"))

def work(n):
    os.write(calls, b"%d\\n" % n)
    time.sleep(random.random() / 250)
    return n * n

async def work_async(n):
    os.write(calls, b"%d\\n" % n)
    await asyncio.sleep(random.random() / 250)
    return n * n

async def main():
    async for n, task in TaskQueue({SLOTS}).stream_async(work_async, range(count), journal="job.db"):
        os.write(output, b"%d:%d\\n" % (n, task.result()))

print(flush=True)
if style == "asyncio":
    asyncio.run(main())
else:
    for n, task in TaskQueue({SLOTS}).stream(work, range(count), journal="job.db"):
        os.write(output, b"%d:%d\\n" % (n, task.result()))
"""


class Report(NamedTuple):
    items: int
    slots: int
    is_complete: bool  # The last run's output has every result exactly once.
    repeated: int  # Calls beyond the first for each item.
    most_repeated: int  # The most calls of any one run that had to be made again.
    yielded_then_repeated: int


def kill_and_resume(folder, style, kills, seed=1):
    draw, count = random.Random(seed), 150 * kills
    calls, output = folder / "calls", folder / "output"
    last_run_of, repeats, yielded, yielded_then_repeated = {}, Counter(), set(), 0
    for run in range(kills + 1):
        calls.write_text("")
        output.write_text("")
        # A run that is to be killed has no end, so that a slow machine cannot miss the moment.
        command = [sys.executable, "-c", _JOB, style, str(count if run == kills else 10**9)]
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as job:
            if run < kills:
                job.stdout.readline()
                # Most kills come among the calls; the others as the journal is made, opened or replayed.
                while run % 4 and not calls.stat().st_size and job.poll() is None:
                    time.sleep(0.001)
                time.sleep(draw.random() * (0.05 if run % 4 else 0.02))
                job.kill()
            job.wait()
        assert job.returncode == (0 if run == kills else -9)
        for item in map(int, calls.read_text().split()):
            yielded_then_repeated += item in yielded
            if item in last_run_of:
                repeats[last_run_of[item]] += 1
            last_run_of[item] = run
        lines = output.read_text().split()
        yielded.update(int(line.partition(":")[0]) for line in lines)
    is_complete = sorted(lines) == sorted(f"{n}:{n * n}" for n in range(count))
    most = max(repeats.values(), default=0)
    return Report(count, SLOTS, is_complete, repeats.total(), most, yielded_then_repeated)
