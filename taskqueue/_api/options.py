"""The options that tasks are added with, some of which may be functions of a task's arguments."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .._admission.ticket import Terms
from .._engine.engine import Engine
from .._limits.cost import parse_cost
from .._limits.interface import ONE_START, Cost
from .._support import checks
from .._values.retry import Retry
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


@dataclass(frozen=True)
class Options:
    fixed: Terms
    computed: Mapping[str, Callable[..., object]] = field(default_factory=dict)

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
            elif name == "idempotent":
                fixed[name] = checks.optional_flag(name, value)
            elif callable(value):
                checks.hook(name, value)
                computed[name] = value
            else:
                fixed[name] = _CHECKS[name](value)
        return self.with_fixed(fixed, computed)

    def with_fixed(
        self, values: Mapping[str, object], computed: Mapping[str, Callable[..., object]] | None = None
    ) -> "Options":
        fixed = self.fixed.copy()
        for name, value in values.items():
            setattr(fixed, name, value)
        return Options(fixed.for_sharing(), self.computed if computed is None else computed)

    def for_task(
        self, engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any], paid: Cost = ONE_START
    ) -> Terms:
        """Runs user code, and raises if the task could never start. A block with no cost goes by `paid`."""
        options = self.fixed.copy()
        settings = engine.settings
        for name, fn in self.computed.items():
            setattr(options, name, _CHECKS[name](fn(*args, **kwargs)))
        if options.key is not None or settings.per_key is not None:
            options.key_limits = engine.key_limits(options.key)
        settings.check_cost(paid if options.cost is ONE_START else options.cost, options.key_limits)
        return options
