"""The options that tasks are added with, some of which may be functions of a task's arguments."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

from .._limits.cost import parse_cost
from .._limits.interface import ONE_START, Cost
from .._runners.running import enclosing
from .._scheduling.terms import Terms
from .._support import checks
from .._values.retry import Retry
from .engine import Engine
from .settings import Settings


def _check_priority(priority: object) -> float:
    as_float = checks.number("priority", priority)
    return priority if isinstance(priority, int) else as_float


def check_key(key: object) -> Hashable:
    try:
        hash(key)
    except TypeError:
        raise TypeError(f"key must be hashable, such as a string, not {key!r}") from None
    return key


_CHECKS: dict[str, Callable[[object], Any]] = {
    "priority": _check_priority,
    "cost": parse_cost,
    "key": check_key,
}


class Options:
    """Those of a queue or of one of its views. It is never changed.

    Attributes:
        fixed: The terms that hold for every task.
        computed: The functions that give the others, by the name of the option.
    """

    def __init__(self, fixed: Terms, computed: Mapping[str, Callable[..., object]]) -> None:
        self.fixed = fixed
        self.computed = computed

    @property
    def are_the_same_for_all(self) -> bool:
        """Whether `fixed` serves for every task as it is."""
        return not self.computed and self.fixed.key is None and self.fixed.cost is ONE_START

    def changed(self, settings: Settings, given: dict[str, Any]) -> "Options":
        fixed: dict[str, Any] = {"has_default_retry": False} if "retry" in given else {}
        computed = {name: fn for name, fn in self.computed.items() if name not in given}
        for name, value in given.items():
            if name == "retry" and isinstance(value, Retry):
                fixed[name] = settings.checked_retry(value)
            elif name == "retry":
                fixed[name] = replace(self.fixed.retry, times=checks.count(name, value, least=0))
            elif name in ("timeout", "deadline"):
                fixed[name] = checks.optional_seconds(name, value)
            elif name in ("idempotent", "rerun"):
                fixed[name] = checks.optional_flag(name, value)
            elif callable(value):
                checks.hook(name, value)
                computed[name] = value
            else:
                fixed[name] = _CHECKS[name](value)
        return Options(self.fixed.changed(**fixed), computed)

    def with_fixed(self, **values: object) -> "Options":
        return Options(self.fixed.changed(**values), self.computed)

    def for_task(
        self, engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any], paid: Cost = ONE_START
    ) -> Terms:
        """Runs user code, and raises if the task could never start. A block with no cost goes by `paid`."""
        options = self.fixed.changed()
        settings = engine.settings
        for name, fn in self.computed.items():
            setattr(options, name, _CHECKS[name](fn(*args, **kwargs)))
        if options.key is not None or settings.per_key is not None:
            options.key_limits = engine.key_limits(options.key)
            options.is_plain = False
        settings.check_cost(paid if options.cost is ONE_START else options.cost, options.key_limits)
        return options


def nested(engine: Engine, terms: Terms, *, needs_worker: bool = False) -> Terms:
    """The terms for a `slot()` or a call through `wrap`, which may borrow the slot of what it runs in."""
    around = enclosing()
    if not around:
        return terms
    terms = terms.changed(enclosing=around)
    ours = tuple(attempt for supervisor, attempt, _ in around if supervisor is engine.attempts)
    if ours:
        terms.nest_in(ours[0])
    # A parent that runs in the executor can lend its slot, but not the executor's worker.
    if not (needs_worker and any(attempt.runner is engine.workers.pool for attempt in ours)):
        terms.lenders = ours
    return terms
