from collections.abc import Callable, Mapping
from typing import Any

from ._failure import Failure
from ._limits.interface import Limit
from ._retry import Retry


class Conventions:
    """The hooks by which an add-on, such as `http_queue`, gives a queue the habits of a protocol."""

    def retry(self, given: int | Retry) -> Retry:
        """Complete a `retry=` given to the queue or to `options`."""
        return given if isinstance(given, Retry) else Retry(given)

    def limit(self, given: Limit) -> Limit:
        """Complete a limit of the queue or of a key."""
        return given

    def before_retry(
        self, failure: Failure, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        """Tidy up after a failure that will be retried, or raise to fail the task instead."""
