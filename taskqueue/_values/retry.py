"""Whether a failed task is tried again."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from .._support import checks
from .failure import On, check_on

if TYPE_CHECKING:
    from .backoff import Backoff


@dataclass(frozen=True)
class Retry:
    """Run a failing task again, up to `times` more times.

    Args:
        times: Retries after the first attempt.
        on: Which failures to retry: an exception class, a tuple of them, or a function of the
            `Failure` that returns `True`. By default, all.
        backoff: How long to wait first. By default, not at all.
    """

    times: int
    _: KW_ONLY
    on: On | None = None
    backoff: "Backoff | None" = None

    def __post_init__(self) -> None:
        vars(self)["times"] = checks.count("times", self.times, least=0)
        check_on(self.on)
        if self.backoff is None:
            return
        from .backoff import Backoff  # Whoever has made one has loaded this, and other programs need not.

        if not isinstance(self.backoff, Backoff):
            raise TypeError(f"backoff must be a Backoff, such as Backoff.fixed(1), not {self.backoff!r}")
