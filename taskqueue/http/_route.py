"""Which requests a task sent on its way to a failure, redirects included.

An attached client knows this. For any other, a response knows its history, but an error mostly does not:
those of urllib, urllib3 and aiohttp name no method, and those of requests and httpx name only the last, so a
POST that was redirected looks like a GET. The rest is in the variables of the client's frames in the
traceback. Where nothing is found, the method is unknown, and the request is not repeated.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from traceback import walk_tb
from typing import Any

from .._values.errors import TaskTimeout
from ._connection import came_from_another_process, causes
from ._foreign import CLIENTS, attribute, host_of, lineage, package_of
from ._reply import lower_headers, response_in, status_of

IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})
_BODILESS_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})
# After 307 and 308 the request is still to be carried out; after these it may have been.
_ANSWERING_REDIRECTS = (301, 302, 303)
_TELLING_PACKAGES = CLIENTS | {"http"}
_UNKNOWN = "?"
_NOTE = "_taskqueue_route"


@dataclass
class Route:
    methods: list[str] = field(default_factory=list)
    host: str | None = None
    answered: bool = False  # An earlier hop may have been carried out.
    bodies: list[bool] = field(default_factory=list)  # For each request that tells, whether it had one.

    @property
    def method(self) -> str | None:
        return next((method for method in self.methods if method != _UNKNOWN), None)

    @property
    def is_idempotent(self) -> bool:
        return bool(self.methods) and IDEMPOTENT_METHODS.issuperset(self.methods)

    @property
    def may_have_body(self) -> bool:
        if self.bodies and (any(self.bodies) or not self.answered):
            return any(self.bodies)
        return not (self.methods and _BODILESS_METHODS.issuperset(self.methods))


def route_of(result: object) -> Route:
    if isinstance(noted := attribute(result, _NOTE), Route):
        return noted
    route = Route()
    if isinstance(result, TaskTimeout):  # It can strike anywhere in a task.
        return route
    response = response_in(result)
    if status_of(response) is not None:
        _add_response(route, response)
    if isinstance(result, BaseException):
        _add_error(route, result)
    return route


def call_and_note_route(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An error loses its frames on the way out of a process, so they are read first."""
    try:
        return fn(*args, **kwargs)
    except Exception as error:
        with suppress(Exception):
            vars(error)[_NOTE] = route_of(error)
        raise


def _add_error(route: Route, error: BaseException) -> None:
    chain = causes(error)
    for link in chain:
        route.host = route.host or _host_in(link)
    for package, variables in _client_frames(chain):
        _add_frame(route, package, variables)
    if not route.methods and not came_from_another_process(error.__cause__):
        _add_request(route, attribute(error, "request"))


def _client_frames(chain: list[BaseException]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for link in chain:
        for frame, _ in walk_tb(link.__traceback__):
            if (package := package_of(frame.f_globals.get("__name__"))) in _TELLING_PACKAGES:
                yield package, frame.f_locals


def _add_frame(route: Route, package: str, variables: Mapping[str, Any]) -> None:
    if package == "urllib":
        if get_method := attribute(request := variables.get("req"), "get_method"):
            _add_method(route, get_method())
            route.bodies.append(attribute(request, "data") is not None)
            route.host = route.host or host_of(attribute(request, "full_url"))
        route.answered |= variables.get("code") in _ANSWERING_REDIRECTS
    elif package == "http":  # A body was being read. A GET proves nothing, as it may follow a redirect.
        if attribute(variables.get("self"), "_method") == "POST":
            _add_method(route, "POST")
    elif package == "urllib3":
        _add_method(route, variables.get("method"))
        _add_urllib3_history(route, variables.get("retries"))
        route.host = route.host or host_of(variables.get("url")) or _host_of_pool(variables.get("self"))
    elif package == "botocore" and isinstance(request := variables.get("request_dict"), dict):
        _add_method(route, request.get("method"))
        route.host = route.host or host_of(request.get("url"))
    elif package in ("requests", "httpx", "httpx2", "aiohttp"):
        _add_request(route, variables.get("request") or variables.get("req"))
        _add_history(route, variables.get("history") or variables.get("hist"))
        if status_of(response := variables.get("self")) is not None:  # Its body was being read.
            _add_response(route, response)


def _add_response(route: Route, response: object) -> None:
    _add_hop(route, response)
    route.host = route.host or _host_in(response)
    _add_history(route, attribute(response, "history"))
    _add_urllib3_history(route, attribute(response, "retries"))


def _add_history(route: Route, history: object) -> None:
    if isinstance(history, (list, tuple)):
        for response in history:
            if not _add_hop(route, response):
                _add_method(route, _UNKNOWN)
            route.answered |= status_of(response) in _ANSWERING_REDIRECTS


def _add_urllib3_history(route: Route, retries: object) -> None:
    for hop in attribute(retries, "history") or ():
        # urllib3 records a 303 after it has changed the method to GET.
        _add_method(route, _UNKNOWN if hop.status == 303 else hop.method)
        route.answered |= hop.status in _ANSWERING_REDIRECTS


def _add_hop(route: Route, response: object) -> bool:
    return (
        _add_request(route, attribute(response, "request"))  # requests, httpx
        or _add_request(route, attribute(response, "request_info"))  # aiohttp
        or _add_method(route, attribute(response, "_original_response", "_method"))  # urllib3
        or _add_method(route, attribute(response, "_method"))  # http.client
    )


def _add_request(route: Route, request: object) -> bool:
    if not _add_method(route, attribute(request, "method")):
        return False
    if (url := attribute(request, "url")) is not None:
        route.host = route.host or host_of(url)
    if headers := lower_headers(attribute(request, "headers")):
        if "transfer-encoding" in headers or headers.get("content-length", "0") != "0":
            route.bodies.append(True)
        elif "content-length" in headers or route.methods[-1] not in ("POST", "PUT", "PATCH"):
            route.bodies.append(False)
    return True


def _add_method(route: Route, method: object) -> bool:
    if isinstance(method, str):
        route.methods.append(method.upper())
    return isinstance(method, str)


def _host_in(thing: object) -> str | None:
    """The host that a response or an error names."""
    keywords = attribute(thing, "kwargs")  # botocore
    return (
        host_of(attribute(thing, "request", "url"))
        or host_of(attribute(thing, "request_info", "url"))
        or host_of(attribute(thing, "url"))
        or host_of(keywords.get("endpoint_url") if isinstance(keywords, dict) else None)
        or _host_of_pool(_pool_of(thing))
    )


def _pool_of(thing: object) -> object:
    if "urllib3.NewConnectionError" in lineage(thing):
        return None  # Its `pool` is a connection, and warns when it is read.
    return attribute(thing, "pool") or attribute(thing, "_pool")


def _host_of_pool(pool: object) -> str | None:
    scheme, host, port = (attribute(pool, name) for name in ("scheme", "host", "port"))
    return host_of(f"{scheme}://{host}:{port}") if scheme and host else None
