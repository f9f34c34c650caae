import logging
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType

logger = logging.getLogger("taskqueue")


def name_of(fn: object) -> str:
    """Name a callable for a message, leaving out its arguments: they may be secret, or huge."""
    while type(fn) in (partial, MethodType):
        fn = fn.func if type(fn) is partial else fn.__func__  # type: ignore[attr-defined]
    # Called under the lock, so it asks nothing of an object that could answer with code of its own.
    has_name = type(fn) in (FunctionType, BuiltinFunctionType, type)
    return repr((fn if has_name else type(fn)).__qualname__)  # type: ignore[attr-defined]
