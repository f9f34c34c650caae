from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from .failure import Failure

EventKind: TypeAlias = Literal[
    "started", "retrying", "succeeded", "failed", "cancelled", "limit_changed", "held", "gave_up"
]


@dataclass(frozen=True)
class Event:
    """One step of a task or of its queue, as `on_event` gets it. What does not apply is `None`.

    Attributes:
        kind: What happened.
        fn: The task's function. A `slot()` or an attached request has none.
        args: Its arguments.
        kwargs: Its keyword arguments.
        key: The task's key, or the key whose limit changed, that is held or that gave up.
        attempt: Which attempt, from 1.
        failure: What went wrong.
        delay: Seconds until the retry, or for which a cooldown holds.
        waited: Seconds that the attempt waited to start.
        duration: Seconds that the attempt ran.
        limit: Which limit changed: "rate" or "concurrency".
        value: That limit's new value.
    """

    kind: EventKind
    fn: Callable[..., Any] | None = None
    args: tuple[Any, ...] | None = None
    kwargs: Mapping[str, Any] | None = None
    key: Hashable = None
    attempt: int | None = None
    failure: Failure | None = None
    delay: float | None = None
    waited: float | None = None
    duration: float | None = None
    limit: Literal["rate", "concurrency"] | None = None
    value: float | None = None
