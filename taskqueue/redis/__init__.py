"""One rate and one cap for many processes, kept on a Redis or Valkey server."""

try:
    import redis as _redis  # noqa: F401
except ImportError as error:
    raise ImportError("taskqueue.redis needs redis-py: pip install redis") from error

from ._concurrency import SharedConcurrency
from ._rate import SharedRate
from ._server import SharedRateError

__all__ = ["SharedConcurrency", "SharedRate", "SharedRateError"]
