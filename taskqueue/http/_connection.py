"""What an error without a reply says about the server, and about how far the request got."""

import errno
import re
from traceback import walk_tb
from typing import Any, NamedTuple

from .._support.objects import attribute
from .._values.outcome import Kind
from ._foreign import lineage
from ._json import as_dict

_MAX_WRAPPERS = 8  # A chain of causes can be a circle.


class Meaning(NamedTuple):
    """What a failure says."""

    kind: Kind
    may_pass: bool = True  # A repeat may succeed.
    may_be_done: bool = True  # The request may have been carried out.


FINAL = Meaning(Kind.FAILED, may_pass=False)
BROKEN = Meaning(Kind.UNREACHABLE)
TIMED_OUT = Meaning(Kind.TIMED_OUT)
_NOT_CONNECTED = Meaning(Kind.UNREACHABLE, may_be_done=False)
_CLIENT_BUSY = Meaning(Kind.CLIENT_BUSY, may_be_done=False)

# The nearest class of an error decides.
_MEANINGS = {
    "taskqueue.GaveUp": FINAL,  # It may also be any client's connection error.
    "builtins.ConnectionRefusedError": _NOT_CONNECTED,
    "builtins.ConnectionError": BROKEN,
    "builtins.TimeoutError": TIMED_OUT,
    "asyncio.TimeoutError": TIMED_OUT,  # A class of its own on Python 3.10.
    "socket.gaierror": _NOT_CONNECTED,
    "ssl.SSLError": BROKEN,  # Unless `_is_bad_tls`.
    "http.IncompleteRead": BROKEN,
    "httplib2.ServerNotFoundError": _NOT_CONNECTED,
    "urllib.ContentTooShortError": BROKEN,
    "urllib3.ConnectTimeoutError": _NOT_CONNECTED,  # Also the base of NewConnectionError.
    "urllib3.EmptyPoolError": _CLIENT_BUSY,
    "urllib3.ProtocolError": BROKEN,
    "urllib3.TimeoutError": TIMED_OUT,
    "requests.ConnectTimeout": _NOT_CONNECTED,
    "requests.ChunkedEncodingError": BROKEN,
    "requests.Timeout": TIMED_OUT,
    "httpx.ConnectError": _NOT_CONNECTED,
    "httpx.ConnectTimeout": _NOT_CONNECTED,
    "httpx.PoolTimeout": _CLIENT_BUSY,
    "httpx.NetworkError": BROKEN,
    "httpx.RemoteProtocolError": BROKEN,
    "httpx.TimeoutException": TIMED_OUT,
    "aiohttp.ClientConnectorError": _NOT_CONNECTED,
    "aiohttp.ConnectionTimeoutError": _NOT_CONNECTED,
    "aiohttp.ServerTimeoutError": TIMED_OUT,
    "aiohttp.ClientConnectionError": BROKEN,
    "aiohttp.ClientPayloadError": BROKEN,
    "aiohttp.ServerFingerprintMismatch": FINAL,
    "botocore.ConnectTimeoutError": _NOT_CONNECTED,
    "botocore.ConnectionClosedError": BROKEN,
    "botocore.IncompleteReadError": BROKEN,
    "botocore.ReadTimeoutError": TIMED_OUT,
    "botocore.ResponseStreamingError": BROKEN,
    "azure.IncompleteReadError": BROKEN,
}

# These say too little themselves, so the error inside decides. The meaning is for when there is none.
_WRAPPERS = {
    "urllib.URLError": FINAL,
    "urllib3.MaxRetryError": FINAL,
    "urllib3.ProxyError": FINAL,
    "urllib3.SSLError": FINAL,
    "requests.ConnectionError": BROKEN,
    "requests.RetryError": FINAL,
    "requests.SSLError": FINAL,
    "botocore.ConnectionError": _NOT_CONNECTED,
    "botocore.HTTPClientError": FINAL,
    "botocore.ProxyConnectionError": BROKEN,
    "botocore.SSLError": FINAL,
    "azure.ServiceRequestError": _NOT_CONNECTED,
    "azure.ServiceResponseError": BROKEN,
    "azure.ServiceResponseTimeoutError": TIMED_OUT,
    "elastic_transport.ConnectionError": BROKEN,
    "elastic_transport.ConnectionTimeout": TIMED_OUT,
    "elastic_transport.TlsError": FINAL,
    # Of any package: openai, anthropic, groq, stripe and many other SDKs share these names.
    "APIConnectionError": BROKEN,
    "APITimeoutError": TIMED_OUT,
}

_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
_NO_SOCKET = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS)
_TLS_BREAK = re.compile("EOF|BAD_RECORD_MAC|DECRYPTION_FAILED|SSLSyscall|SSLZeroReturn|SSLWant")
_AFTER_HANDSHAKE = frozenset({"httpx.ReadError", "httpx.WriteError", "aiohttp.ClientPayloadError"})
_TUNNEL_FAULT = re.compile(r"(Tunnel connection failed: |Socket error: )?50[234]\b")
# httpx takes it for a mistake of its own if an HTTP/2 connection or stream that it uses has ended.
_HTTP2_RACE = re.compile(
    r"(?P<unsent>SEND_HEADERS.*ConnectionState\.CLOSED)"
    r"|ConnectionState\.CLOSED|Invalid input StreamInputs"
    r"|(?:NoSuchStream|StreamClosed|StreamIDTooLow|TooManyStreams)Error"
)
_HTTP2_MODULES = ("h2.", "hpack.", "httpcore._sync.http2")


def causes(error: object) -> list[Any]:
    """The error and those it wraps, outermost first. Anything else, such as a response, wraps none."""
    chain = [error]
    while isinstance(error, BaseException) and len(chain) < _MAX_WRAPPERS:
        group = attribute(error, "exceptions")
        places = (
            attribute(error, "reason"),
            as_dict(attribute(error, "kwargs")).get("error"),  # botocore
            attribute(error, "inner_exception"),  # azure-core
            *(group[:1] if isinstance(group, tuple) else ()),
            *error.args[:4],
            error.__cause__,
        )
        inner = next((place for place in places if isinstance(place, BaseException)), None)
        # A process pool leaves such a text in place of an error's cause and traceback.
        if inner is None or type(inner).__name__.endswith("RemoteTraceback"):
            break
        chain.append(error := inner)
    return chain


def meaning_of(error: BaseException) -> Meaning:
    """An error of the user's own is final, whatever caused it."""
    chain = causes(error)
    for link in chain:
        name = _known_as(link)
        meaning = _WRAPPERS.get(name) or _MEANINGS.get(name) or _meaning_of_unlisted(link, link is not error)
        if name not in _WRAPPERS:
            break
    if meaning.kind is not Kind.UNREACHABLE:
        return meaning
    # Clients report a bad certificate, and a process with no sockets left, as they do a dead server.
    if _is_bad_tls(chain):
        return FINAL
    if any(attribute(link, "errno") in _NO_SOCKET for link in chain):
        return meaning._replace(kind=Kind.CLIENT_BUSY)
    return meaning


def is_bare(error: BaseException) -> bool:
    """Whether it is one of Python's own, such as `ConnectionRefusedError`, and so may be any library's."""
    return (
        _known_as(error).partition(".")[0] in ("builtins", "asyncio", "socket", "ssl")
        or type(error) is OSError
    )


def grpc_never_connected(error: BaseException) -> bool:
    """gRPC has one code for this and for a server that is going down. Only its text tells them apart."""
    return "grpc.RpcError" in lineage(error) and "Failed to connect to remote host" in str(error)


def _known_as(error: BaseException) -> str:
    names = (name for full in lineage(error) for name in (full, full.partition(".")[2]))
    return next((name for name in names if name in _MEANINGS or name in _WRAPPERS), "")


def _meaning_of_unlisted(error: BaseException, is_wrapped: bool) -> Meaning:
    if grpc_never_connected(error):
        return _NOT_CONNECTED
    code = attribute(error, "errno")
    if code in _NO_SOCKET:
        # Outside a client's error it may come from opening a file, after the request.
        return _CLIENT_BUSY._replace(may_be_done=not is_wrapped)
    classes = lineage(error)
    if (fault := _TUNNEL_FAULT.match(str(error))) and (
        fault[1] or is_wrapped or "httpx.ProxyError" in classes
    ):
        return _NOT_CONNECTED
    if "httpx.LocalProtocolError" in classes and (race := _HTTP2_RACE.search(repr(causes(error)))):
        return _NOT_CONNECTED if race["unsent"] else BROKEN
    return BROKEN if code in _NO_ROUTE or _is_slip_in_http2(error) else FINAL


def _is_slip_in_http2(error: BaseException) -> bool:
    """httpcore lets out any error of h2 while a body is read, or while threads race for a connection."""
    modules = ["", *(frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))]
    return modules[-1].startswith(_HTTP2_MODULES)


def _is_bad_tls(chain: list[BaseException]) -> bool:
    """Whether the two sides cannot agree, as opposed to a connection that broke halfway."""
    tls = next((link for link in reversed(chain) if "ssl.SSLError" in lineage(link)), None)
    # An error that crossed a process has lost its cause, but still quotes it.
    text = f"{type(tls).__name__} {tls}" if tls else str(chain[-1])
    if tls is None and "[SSL" not in text:
        return False
    if "CERTIFICATE" in text.upper():
        return True
    had_connected = any(not _AFTER_HANDSHAKE.isdisjoint(lineage(link)) for link in chain)
    return not (had_connected or _TLS_BREAK.search(text))
