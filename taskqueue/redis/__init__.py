"""One rate and one cap for many processes, kept on a Redis or Valkey server."""

try:
    import redis as _redis  # noqa: F401
except ImportError as error:
    raise ImportError("taskqueue.redis needs redis-py: pip install redis") from error

from .._shared.store import SharedRateError
from ._limits import SharedConcurrency, SharedRate

__all__ = ["SharedConcurrency", "SharedRate", "SharedRateError"]
