import logging

logger = logging.getLogger("taskqueue")


def name_of(fn: object) -> str:
    """Name a callable for a message, leaving out its arguments: they may be secret, or huge."""
    fn = getattr(fn, "func", fn)
    return repr(getattr(fn, "__qualname__", None) or type(fn).__qualname__)
