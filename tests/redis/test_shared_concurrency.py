"""The contract of a shared cap on Redis, and what only a server can do to one."""

import signal

from tests.shared.helpers import process, stays_waiting, wait_for_line
from tests.shared.test_concurrency import *  # noqa: F403
from tests.support.tasks import PATIENCE


def test_a_restart_forgets_no_running_call(server, store, cap, make_queue, outage):
    queue = make_queue(cap(1))
    queue.add(int).result()
    with process(f"""
        queue = TaskQueue({store.source("SharedConcurrency", 1)})
        queue.add(lambda: (print("running"), sys.stdin.readline())).result()
    """) as holder:
        holder.stdout.readline()
        holder.send_signal(signal.SIGSTOP)  # So that the other is the first to come back.
        server.kill()
        task = queue.add(int)
        assert outage.wait(PATIENCE)
        server.start()
        wait_for_line(store, 1, of="cap")
        holder.send_signal(signal.SIGCONT)
        assert stays_waiting(task, 2.7)
        print(file=holder.stdin, flush=True)
        assert task.result(PATIENCE) == 0
