"""A queue for HTTP calls, and the rules it is made of. None of the clients is imported."""

from ._classify import is_throttled, is_transient, retry_after
from ._queue import HttpQueue, http_queue

__all__ = ["HttpQueue", "http_queue", "is_throttled", "is_transient", "retry_after"]
