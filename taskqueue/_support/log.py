import logging
import re
import traceback
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

logger = logging.getLogger("taskqueue")

_URL = r"""\b(\w{1,20}://)(?:[^\s/]*@)?([\w.:\[\]-]*)[^\s'"]*"""
_PATH_WITH_QUERY = r"""(?<![^\s'"])/[^\s'"?]*\?[^\s'"]*=[^\s'"]*"""


def log_failure(message: str, error: BaseException | None) -> None:
    """Log an error with its traceback. Of the URLs that clients quote, only the site is shown."""
    text = "".join(traceback.format_exception(error))
    # For a replacement with groups in it, `re` would import a module, which fails while Python exits.
    without_urls = re.sub(_URL, lambda url: f"{url[1]}{url[2]}/...", text)
    safe = re.sub(_PATH_WITH_QUERY, "/...", without_urls)
    if safe == text:
        logger.error("%s", message, exc_info=error)
    else:
        logger.error("%s\n%s", message, safe.rstrip())


def name_of(fn: object) -> str:
    """Name a callable for a message, leaving out its arguments: they may be secret, or huge."""
    return repr(_innermost(fn).__qualname__)


def identity_of(fn: object) -> int:
    """The same for callables that run the same code, such as the closures of one `lambda`."""
    fn = _innermost(fn)
    return id(fn.__code__) if type(fn) is FunctionType else hash(fn.__qualname__)


def _innermost(fn: Any) -> Any:
    """Called under the lock, so it asks nothing of an object that could answer with code of its own."""
    while issubclass(type(fn), (partial, MethodType)):
        fn = fn.__func__ if type(fn) is MethodType else fn.func
    return fn if type(fn) in (FunctionType, BuiltinFunctionType, type) else type(fn)
