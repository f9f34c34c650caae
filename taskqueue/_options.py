"""The terms that tasks are added on, some of which may be functions of a task's arguments."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from . import _checks as checks
from ._engine import Engine
from ._limits.cost import parse_cost
from ._limits.interface import ONE_START
from ._limits.keys import KeyLimits
from ._retry import Retry
from ._scheduling.job import Terms
from ._settings import Settings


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
    terms: Terms
    computed: Mapping[str, Callable[..., object]] = field(default_factory=dict)

    @property
    def are_plain(self) -> bool:
        """Whether `terms` serves for every task as it is."""
        return not self.computed and self.terms.key is None and self.terms.cost is ONE_START

    def changed(self, settings: Settings, given: dict[str, Any]) -> "Options":
        fixed: dict[str, Any] = {}
        computed = {name: fn for name, fn in self.computed.items() if name not in given}
        for name, value in given.items():
            if name == "retry" and isinstance(value, Retry):
                fixed[name] = settings.checked_retry(value)
            elif name == "retry":
                fixed[name] = replace(self.terms.retry, times=checks.count(name, value, least=0))
            elif name in ("timeout", "deadline"):
                fixed[name] = checks.optional_seconds(name, value)
            elif callable(value):
                checks.hook(name, value)
                computed[name] = value
            else:
                fixed[name] = _CHECKS[name](value)
        return Options(replace(self.terms, **fixed), computed)

    def terms_for(self, engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Terms:
        """Runs user code, and raises if the task could never start."""
        terms, settings = self.terms, engine.settings
        own = {name: _CHECKS[name](fn(*args, **kwargs)) for name, fn in self.computed.items()}
        cost, key = own.get("cost", terms.cost), own.get("key", terms.key)
        limits = key_limits(engine, key) if key is not None or settings.per_key is not None else None
        settings.check_cost(cost, limits)
        if cost is not ONE_START:
            engine.has_seen_costs = True
        priority = own.get("priority", terms.priority)
        return Terms(priority, cost, key, limits, terms.retry, terms.timeout, terms.deadline)


def key_limits(engine: Engine, key: Hashable) -> KeyLimits:
    gate = engine.core.keys.gates.get(key)
    return engine.settings.limits_of(key) if gate is None else gate.limits
