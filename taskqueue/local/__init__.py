"""One rate and one cap for this user's processes on this machine, kept in a SQLite file."""

from .._shared.store import SharedRateError
from ._limits import SharedConcurrency, SharedRate

__all__ = ["SharedConcurrency", "SharedRate", "SharedRateError"]
