"""What a journal costs, how a resumed job scales, and a job that is killed a hundred times."""

import os
import tempfile
from pathlib import Path

from tests.streams.killed_job import kill_and_resume
from tests.support.scripts import run_python

# Each run has a process of its own, so that its peak memory is its own.
_JOB = """
import asyncio, logging, resource, sys, time
from taskqueue import TaskQueue

logging.disable()
style, count, path = sys.argv[1], int(sys.argv[2]), sys.argv[3]
rows = ({"id": n, "text": f"the text of row {n}"} for n in range(count))

def label(row):
    return {"label": "positive", "score": row["id"] / 7}

async def label_async(row):
    return label(row)

async def count_async(results):
    done = 0
    async for _, task in results:
        done += task.exception() is None
    return done

queue, began = TaskQueue(32), time.perf_counter()
if style == "stream":
    done = sum(task.exception() is None for _, task in queue.stream(label, rows, journal=path))
else:
    done = asyncio.run(count_async(queue.stream_async(label_async, rows, journal=path)))
took = time.perf_counter() - began
assert done == count
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(took, peak, queue.stats().started)
"""


def run(style, count, path):
    """Returns the seconds taken, the peak memory in MB, and the number of calls."""
    done = run_python("-c", _JOB, style, str(count), path, timeout=None)
    assert done.returncode == 0, done.stderr
    took, peak, calls = done.stdout.split()
    return float(took), int(peak) / 1e6, int(calls)


def throughput_and_resuming(style, sizes=(100_000, 1_000_000)):
    for count in sizes:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "job.db")
            took, peak, _ = run(style, count, path)
            verdict = "met" if count / took >= 5000 else "MISSED"
            print(
                f"{style}, {count:,} items: {count / took:,.0f} stored a second (target 5,000: {verdict}), "
                f"peak {peak:.0f} MB, file {os.path.getsize(path) / 1e6:.0f} MB"
            )
            took, peak, calls = run(style, count, path)
            print(
                f"  resumed: {took / count * 1e6:.1f} µs an item, peak {peak:.0f} MB, {calls} calls",
                flush=True,
            )


def killed(style, kills=100):
    with tempfile.TemporaryDirectory() as folder:
        report = kill_and_resume(Path(folder), style, kills)
    print(
        f"{style}, killed {kills} times: {report.items:,} results exactly once: {report.is_complete}; "
        f"{report.repeated} calls made again, at most {report.most_repeated} for one kill "
        f"({report.slots} slots), {report.yielded_then_repeated} of them after being yielded",
        flush=True,
    )


def main():
    for style in ("stream", "stream_async"):
        throughput_and_resuming(style)
    for style in ("threads", "asyncio"):
        killed(style)
