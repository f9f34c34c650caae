"""The hosts that have lately had a request which belonged to no task, or which no queue carried.

Such a request may come from a thread that a task has started, and that task must then not be run again.
"""

from .._support.recent import MOST_REMEMBERED

ownerless_count = 0
latest: str | None = None
ownerless: dict[str, int] = {}  # For each host: the count at its latest such request.


def note_ownerless(host: str) -> None:
    """It takes no lock. Threads that race may give two requests one number, which does no harm."""
    global ownerless_count, latest
    latest = host
    ownerless_count += 1
    if len(ownerless) > MOST_REMEMBERED:
        ownerless.clear()
    ownerless[host] = ownerless_count
