"""What becomes of queues when the process exits or forks."""

import concurrent.futures.thread  # noqa: F401 (its exit hook must be older than ours, so as to run after it)
import os
import sys
import threading
import time
import weakref
from typing import Protocol

from .. import _cancelling as cancelling
from .. import _controls as controls
from .._engine import Engine
from .._log import logger
from .._scheduling.lifecycle import TRANSITIONS
from .._stats import State
from .._task import CANCELLED
from .interrupts import ctrl_c

_EXITING = "the interpreter is exiting"
EXPLAIN_AFTER = 2.0
_LOOK_EVERY = 0.05


class _Queue(Protocol):
    def _adopt(self, engine: Engine) -> None: ...


_engines: dict["weakref.ref[Engine]", "weakref.ref[_Queue]"] = {}
_hooked_after: set[type] = set()
_inherited: list[Engine] = []
_is_exiting = False


def register(engine: Engine, queue: _Queue) -> None:
    _engines[weakref.ref(engine, _forget)] = weakref.ref(queue)
    # Hooks run newest first, and ours must run while a foreign executor still takes work.
    kind = type(engine.settings.executor)
    try:
        if kind not in _hooked_after:
            # Unlike `atexit`, this runs before threads are joined, and in `multiprocessing` children.
            threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
            _hooked_after.add(kind)
    except RuntimeError:
        _close_for_exit(engine, interrupted=False)
    if _is_exiting:
        _close_for_exit(engine, interrupted=False)


def is_exiting() -> bool:
    return _is_exiting


def _forget(dead: "weakref.ref[Engine]") -> None:
    _engines.pop(dead, None)


def _live_engines() -> list[Engine]:
    return [engine for ref in _engines.copy() if (engine := ref()) is not None]


def _finish_at_exit() -> None:
    global _is_exiting
    _is_exiting = True
    # At a prompt, the last exception may be hours old.
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")
    engines = _live_engines()
    try:
        for engine in engines:
            _close_for_exit(engine, interrupted or engine.was_interrupted or ctrl_c.is_fresh)
        _wait_at_exit(engines)
    except KeyboardInterrupt:
        for engine in engines:
            _close_for_exit(engine, interrupted=True)


def _close_for_exit(engine: Engine, interrupted: bool) -> None:
    engine.allows_follow_ups = False
    if interrupted:
        engine.act(controls.interrupt, engine)
    else:
        engine.act(controls.let_go, engine, _EXITING)


def _wait_at_exit(engines: list[Engine]) -> None:
    explain_at = time.monotonic() + EXPLAIN_AFTER
    pause = 0.001
    # All at once: a task of one queue may be waiting for work that another is about to drop.
    while busy := [engine for engine in engines if engine.act(_has_work_worth_waiting_for, engine)]:
        if time.monotonic() > explain_at:
            explain_at = float("inf")
            for engine in busy:
                _explain_wait(engine)
        time.sleep(pause)
        pause = min(2 * pause, _LOOK_EVERY)
    for engine in engines:
        # Python would wait neither for daemons, such as one that closes a loop, nor for one just starting.
        for thread in engine.finishing_threads():
            thread.join(EXPLAIN_AFTER)


def _explain_wait(engine: Engine) -> None:
    stats = engine.stats()
    cooldown = f", behind a cooldown of {stats.cooldown_remaining:.0f} s" if stats.cooldown_remaining else ""
    logger.warning(
        "%r: exit waits for %d running and %d waiting task(s)%s; Ctrl-C aborts them",
        *(engine.name, stats.running, stats.waiting, cooldown),
    )


def _has_work_worth_waiting_for(engine: Engine) -> bool:
    """Drops what could never finish: jobs of loops that nobody runs, and those that nothing will start."""
    core, dropped = engine.core, 0
    for host in engine.hosts.borrowed():
        if not host.loop.is_running():
            dropped += sum(job.future is not None for job in host.jobs)
            cancelling.evict(engine, host, for_good=True)
    is_stranded = (
        any(meter.unreachable for meter in core.throttle.meters) or not engine.settings.clock.runs_itself
    )
    if is_stranded and core.waiting and (not core.running or engine.settings.clock.runs_itself):
        for job in core.waiting_jobs():
            dropped += 1
            engine.drop(job, CANCELLED, _EXITING)
    controls.log_dropped(engine, dropped, f"{_EXITING} and their loop, clock or server stands still")
    # A loop that still runs belongs to another thread, which decides for itself whether exit waits.
    elsewhere = sum(len(host.jobs) for host in engine.hosts.borrowed())
    return core.waiting + len(core.running) > elsewhere


def _renew_in_child() -> None:
    """Each queue gets a new engine. The old one may be in mid-change, and its threads are gone."""
    global _is_exiting
    _is_exiting = ctrl_c.is_fresh = False
    queues = _engines.copy()
    _engines.clear()
    for ref, queue_ref in queues.items():
        old, queue = ref(), queue_ref()
        if old is None:
            continue
        old.is_inherited = True
        old.new_lock()
        if old.hosts.own is not None:
            old.hosts.own.disown()
        _inherited.append(old)  # Freeing the parent's arguments here would run their finalisers twice.
        if queue is not None:
            new = type(old)(old.settings)
            new.failure = old.failure
            for call, state in TRANSITIONS[State.RUNNING].items():
                if state is old.core.state:
                    new.core.apply(call, new.now)
            queue._adopt(new)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_in_child)
