"""One step on a shared cap. `redis/concurrency.lua` does the same on a server, which may lose its data."""

import math
from itertools import groupby
from typing import Any

from ._tables import Tables

Process = dict[str, Any]  # It counts for what it is `running`, plus what it was last `granted`.

_HEARD_WITHIN = 2  # Seconds in which every live process that runs or waits calls at least once.
_TOLD = ("id", "bell", "count", "running", "wanted")


def lease(tables: Tables, keys: list[str], ask: dict[str, Any]) -> list[Any]:
    """Takes one process's word for what it runs and wants, and answers with how many more it may start."""
    now = tables.now
    state = tables.load(keys[0])
    asker = {name: ask[name] for name in _TOLD}
    asker |= {"priority": float(ask["priority"]), "granted": 0, "heard": now, "expires": now + ask["term"]}
    # Nobody could reach the file, as when its disk was full. That is no sign that they have died.
    # One that has called before may have shut them out itself, by being frozen with the file's lock.
    may_have_been_shut = ask["was_cut_off"] or ask["known_at"] > 0
    was_away = may_have_been_shut and now - state.get("updated", now) > _HEARD_WITHIN
    processes = []
    for process in state.get("processes", ()):
        if was_away:
            process["expires"] = max(process["expires"], now + _HEARD_WITHIN)
        if process["id"] == ask["id"]:
            if process["wanted"] and ask["wanted"] and not ask["has_started"]:
                processes.append(asker)  # It keeps its turn.
        elif process["expires"] > now:
            if now - process["heard"] > _HEARD_WITHIN:
                process["wanted"] = 0
            processes.append(process)
    if asker not in processes and ask["running"] + ask["wanted"]:
        processes.append(asker)
    _share_out(tables, processes, asker)
    tables.save(keys[0], {"updated": now, "processes": processes}, now + 3600)
    return [now, asker["granted"]]


def _share_out(tables: Tables, processes: list[Process], asker: Process) -> None:
    """By priority, and evenly among equals. One whose share is not what it holds is told to call."""
    count = min(process["count"] for process in (asker, *processes))
    unshared = max(0, count - sum(process["running"] for process in processes))
    free = max(0, unshared - sum(process["granted"] for process in processes))
    waiting = sorted((it for it in processes if it["wanted"]), key=lambda it: -it["priority"])
    for _, group in groupby(waiting, key=lambda it: it["priority"]):
        equals = list(group)
        for place, process in enumerate(equals):
            share = min(process["wanted"], math.ceil(unshared / (len(equals) - place)))
            unshared -= share
            more = min(share - process["granted"], free)
            free -= max(0, more)
            if process is asker:
                asker["granted"] = more
            elif more:
                tables.ring(process["bell"], process["id"])
