"""One step on a shared cap. `redis/concurrency.lua` does the same on a server, which may lose its data."""

import math
from itertools import groupby
from typing import Any

from ._tables import Tables

Process = dict[str, Any]  # It counts for what it is `running`, plus what it was last `granted`.

_HEARD_WITHIN = 2  # Seconds in which every live process that runs or waits calls at least once.


def lease(tables: Tables, keys: list[str], ask: dict[str, Any]) -> list[Any]:
    """Takes one process's word for what it runs and wants, and answers with how many more it may start."""
    now = tables.now
    state = tables.load(keys[0])
    asker = {
        "id": ask["id"],
        "bell": ask["bell"],
        "count": ask["count"],
        "running": ask["running"],
        "wanted": ask["wanted"],
        "priority": float(ask["priority"]),
        "granted": 0,
        "heard": now,
        "expires": now + ask["term"],
    }
    # Nobody could reach the file, as when its disk was full. That is no sign that they have died.
    # One that has called before may have shut them out itself, by being frozen with the file's lock.
    may_have_been_shut = ask["was_cut_off"] or ask["known_at"] > 0
    was_away = may_have_been_shut and now - state.get("updated", now) > _HEARD_WITHIN
    stored = state.get("processes", ())
    processes = {it["id"]: it for it in stored if was_away or it["expires"] > now}  # In order of their turn.
    was_waiting = processes.get(ask["id"], asker)["wanted"]
    for process in processes.values():
        if was_away:
            process["expires"] = max(process["expires"], now + _HEARD_WITHIN)
        if now - process["heard"] > _HEARD_WITHIN:
            process["wanted"] = 0
    if ask["has_started"] or not was_waiting:
        processes.pop(ask["id"], None)  # It goes to the back.
    processes[ask["id"]] = asker
    _share_out(tables, list(processes.values()), asker)
    if not ask["running"] + ask["wanted"]:
        del processes[ask["id"]]
    tables.save(keys[0], {"updated": now, "processes": list(processes.values())}, now + 3600)
    return [now, asker["granted"]]


def _share_out(tables: Tables, processes: list[Process], asker: Process) -> None:
    """By priority, and evenly among equals. One whose share is not what it holds is told to call."""
    count = min(process["count"] for process in processes)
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
