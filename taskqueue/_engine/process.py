"""What becomes of queues when the process exits or forks."""

import os
import sys
import time
import weakref
from typing import Protocol

from .._runners.own_loop import close_own_loops, forget_own_loops
from .._scheduling import controls
from .._scheduling.lifecycle import TRANSITIONS
from .._support.compat import register_exit_hook
from .._support.log import logger
from .._values.stats import State
from .engine import Engine

_EXITING = "the interpreter is exiting"
EXPLAIN_AFTER = 2.0
_LOOK_EVERY = 0.05


class _Queue(Protocol):
    def _adopt(self, engine: Engine) -> None: ...


_engines: dict["weakref.ref[Engine]", "weakref.ref[_Queue]"] = {}
_hooked_after: set[type] = set()
_inherited: list[object] = []
_is_exiting = False


def register(engine: Engine, queue: _Queue) -> None:
    _engines[weakref.ref(engine, _forget)] = weakref.ref(queue)
    # Hooks run newest first, and ours must run while a foreign executor still takes work.
    kind = type(engine.settings.executor)
    try:
        if kind not in _hooked_after:
            register_exit_hook(_finish_at_exit)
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
            _close_for_exit(engine, interrupted or engine.waits.was_interrupted)
        _wait_at_exit(engines)
        close_own_loops(EXPLAIN_AFTER)
    except KeyboardInterrupt:
        for engine in engines:
            _close_for_exit(engine, interrupted=True)


def _close_for_exit(engine: Engine, interrupted: bool) -> None:
    if interrupted:
        engine.lock.run(controls.abort_for_ctrl_c, engine.scheduler)
    else:
        engine.lock.run(controls.let_go, engine.scheduler, _EXITING, False)


def _wait_at_exit(engines: list[Engine]) -> None:
    explain_at = time.monotonic() + EXPLAIN_AFTER
    pause = 0.001
    # All at once: a task of one queue may be waiting for work that another is about to drop.
    while busy := [engine for engine in engines if engine.lock.run(_has_work_worth_waiting_for, engine)]:
        if time.monotonic() > explain_at:
            explain_at = float("inf")
            for engine in busy:
                _explain_wait(engine)
        time.sleep(pause)
        pause = min(2 * pause, _LOOK_EVERY)
    for engine in engines:
        # Python would wait neither for daemons nor for one just starting.
        for thread in engine.finishing_threads():
            thread.join(EXPLAIN_AFTER)


def _explain_wait(engine: Engine) -> None:
    stats = engine.stats()
    cooldown = f", behind a cooldown of {stats.cooldown_remaining:.0f} s" if stats.cooldown_remaining else ""
    logger.warning(
        "%r: exit waits for %d running and %d waiting task(s)%s; Ctrl-C aborts them",
        *(engine.name, stats.running, stats.waiting, cooldown),
    )


def _has_work_worth_waiting_for(now: float, engine: Engine) -> bool:
    """Drops what could never finish: jobs of loops that nobody runs, and those that nothing will start."""
    scheduler = engine.scheduler
    runs_itself = engine.settings.clock.runs_itself
    stopped = [runner for runner in engine.loops.on_users_loops() if not runner.loop.is_running()]
    dropped = sum(engine.attempts.evict(now, runner, True, None) for runner in stopped)
    limiters = (limiter for gate in scheduler.all_gates() for limiter in gate.limiters)
    is_unreachable = any(limiter.status().is_unreachable for limiter in limiters)
    if is_unreachable or (not runs_itself and not scheduler.admission.attempts):
        stranded = scheduler.waiting_jobs()
        controls.drop_all(now, scheduler, stranded, _EXITING, None)
        dropped += len(stranded)
    scheduler.reporter.dropped(dropped, f"{_EXITING} and their loop, clock or server stands still")
    # Blocks, and loops that still run, belong to other threads, which decide for themselves if exit waits.
    return bool(scheduler.admission.runners - {engine.calling_threads, *engine.loops.on_users_loops()})


def _renew_in_child() -> None:
    """Each queue gets a new engine. The old one may be in mid-change, and its threads are gone."""
    global _is_exiting
    _is_exiting = False
    queues = _engines.copy()
    _engines.clear()
    _inherited.append(forget_own_loops())
    for ref, queue_ref in queues.items():
        old = ref()
        queue = queue_ref()
        if old is None:
            continue
        old.lock.is_inherited = True
        old.lock.renew()
        _inherited.append(old)  # Freeing the parent's arguments here would run their finalisers twice.
        if queue is not None:
            new = Engine(old.settings)
            for trigger, state in TRANSITIONS[State.RUNNING].items():
                if state is old.scheduler.lifecycle.state:
                    new.scheduler.change_state(new.settings.clock.now(), trigger)
            new.scheduler.lifecycle.failure = old.scheduler.lifecycle.failure
            queue._adopt(new)
            if any(not (rate.is_automatic or rate.is_remote) for rate in new.settings.rates):
                new.listen(_UnsharedRateWarning(new.name))


class _UnsharedRateWarning:
    """Hears the events of a forked child's queue, and speaks at the first."""

    def __init__(self, queue_name: str) -> None:
        self._unsaid = [queue_name]

    def __call__(self, event: object) -> None:
        if self._unsaid:
            logger.warning(
                "%r is used in a forked process, and each process has the whole rate to itself; to share "
                "it, give the queue a taskqueue.local.SharedRate",
                self._unsaid.pop(),
            )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_in_child)
