"""A rate that is not shared, in a forked child."""

from tests.support.scripts import run_script

from .test_processes import needs_fork


@needs_fork
def test_a_child_says_once_that_it_has_the_whole_rate(store):
    done = run_script(f"""
        rates = {{"given": "500/s", "unused": "500/s", "found": "auto", "none": None}}
        rates["shared"] = {store.source("SharedRate", "500/s")}
        queues = {{name: TaskQueue(rate=rate, name=name) for name, rate in rates.items()}}
        if os.fork():
            os.wait()
        for name in rates.keys() - {{"unused"}}:
            list(queues[name].map(str, range(3)))
    """)
    (warning,) = (line for line in done.stderr.splitlines() if "whole rate" in line)
    assert done.returncode == 0 and "'given'" in warning and "taskqueue.local.SharedRate" in warning
