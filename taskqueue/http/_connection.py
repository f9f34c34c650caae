"""What an error without a response says about the request."""

import enum
import errno

from ._foreign import attribute, lineage

_MAX_WRAPPERS = 8  # A chain of causes can be a circle.


class Fate(enum.Enum):
    REFUSED = enum.auto()  # Surely not carried out.
    LOST = enum.auto()  # Perhaps carried out.
    FINAL = enum.auto()  # No network trouble, or none that a repeat would cure.


# The nearest class of an error decides.
_FATES = {
    "builtins.ConnectionRefusedError": Fate.REFUSED,
    "builtins.ConnectionError": Fate.LOST,
    "builtins.TimeoutError": Fate.LOST,
    "asyncio.TimeoutError": Fate.LOST,  # A class of its own on Python 3.10.
    "socket.gaierror": Fate.REFUSED,
    "ssl.SSLEOFError": Fate.LOST,
    "ssl.SSLSyscallError": Fate.LOST,
    "ssl.SSLZeroReturnError": Fate.LOST,
    "ssl.SSLError": Fate.FINAL,
    "http.IncompleteRead": Fate.LOST,
    "urllib.ContentTooShortError": Fate.LOST,
    "urllib3.ConnectTimeoutError": Fate.REFUSED,  # Also the base of NewConnectionError.
    "urllib3.ProtocolError": Fate.LOST,
    "urllib3.TimeoutError": Fate.LOST,
    "requests.ConnectTimeout": Fate.REFUSED,
    "requests.ChunkedEncodingError": Fate.LOST,
    "requests.Timeout": Fate.LOST,
    "httpx.ConnectError": Fate.REFUSED,
    "httpx.ConnectTimeout": Fate.REFUSED,
    "httpx.PoolTimeout": Fate.REFUSED,
    "httpx.NetworkError": Fate.LOST,
    "httpx.RemoteProtocolError": Fate.LOST,
    "httpx.TimeoutException": Fate.LOST,
    "aiohttp.ClientConnectorError": Fate.REFUSED,
    "aiohttp.ConnectionTimeoutError": Fate.REFUSED,
    "aiohttp.ClientConnectionError": Fate.LOST,
    "aiohttp.ClientPayloadError": Fate.LOST,
    "aiohttp.ClientSSLError": Fate.FINAL,
    "aiohttp.ServerFingerprintMismatch": Fate.FINAL,
    "botocore.ConnectionError": Fate.REFUSED,
    "botocore.ConnectionClosedError": Fate.LOST,
    "botocore.ReadTimeoutError": Fate.LOST,
    "botocore.ResponseStreamingError": Fate.LOST,
    "botocore.SSLError": Fate.FINAL,
}

# These say too little themselves, so the error inside decides. The fate is for when there is none.
_WRAPPERS = {
    "urllib.URLError": Fate.FINAL,
    "urllib3.MaxRetryError": Fate.FINAL,
    "urllib3.ProxyError": Fate.FINAL,
    "urllib3.SSLError": Fate.FINAL,
    "requests.ConnectionError": Fate.LOST,
    "requests.RetryError": Fate.FINAL,
    "requests.SSLError": Fate.FINAL,
    "openai.APIConnectionError": Fate.LOST,
    "anthropic.APIConnectionError": Fate.LOST,
}


def causes(error: BaseException) -> list[BaseException]:
    """The error and those it wraps, outermost first."""
    chain = [error]
    while len(chain) < _MAX_WRAPPERS:
        places = (attribute(error, "reason"), *error.args, error.__cause__)
        inner = next((place for place in places if isinstance(place, BaseException)), None)
        if inner is None:
            break
        chain.append(error := inner)
    return chain


def fate_of(error: BaseException) -> Fate:
    """How far the request got. An error of the user's own is final, whatever caused it."""
    chain = causes(error)
    # httpx reports a bad certificate as it does a refused connection.
    if _own_fate(chain[-1]) is Fate.FINAL and "ssl.SSLError" in lineage(chain[-1]):
        return Fate.FINAL
    fate = Fate.FINAL
    for link in chain:
        if came_from_another_process(link):
            break
        name = _known_as(link)
        if name not in _WRAPPERS:
            return _own_fate(link)
        fate = _WRAPPERS[name]
    return fate


def came_from_another_process(cause: BaseException | None) -> bool:
    """Whether this is the text that a process pool leaves in place of an error's cause and traceback."""
    return type(cause).__name__.endswith("RemoteTraceback")


def _known_as(error: BaseException) -> str:
    return next((name for name in lineage(error) if name in _FATES or name in _WRAPPERS), "")


def _own_fate(error: BaseException) -> Fate:
    unreachable = attribute(error, "errno") in (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
    return _FATES.get(_known_as(error), Fate.LOST if unreachable else Fate.FINAL)
