"""Which requests a call sent on its way to a failure, redirects included.

A response knows its history. An error mostly does not: those of urllib, urllib3 and aiohttp name no method,
and those of requests and httpx name only the last, so a POST that was redirected looks like a GET. The rest
is in the variables of the client's frames in the traceback. Where nothing is found, the method is unknown.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from traceback import walk_tb
from typing import Any

from .._errors import TaskTimeout
from ._connection import came_from_another_process, causes
from ._foreign import CLIENTS, attribute, package_of
from ._reply import response_in, status_of

# After 307 and 308 the request is still to be carried out; after these it may have been.
_ANSWERING_REDIRECTS = (301, 302, 303)
_UNKNOWN = "?"


@dataclass
class Route:
    methods: set[str] = field(default_factory=set)
    answered: bool = False  # An earlier hop may have been carried out.

    def only(self, methods: frozenset[str]) -> bool:
        """Whether every request is known to have used one of these methods."""
        return bool(self.methods) and self.methods <= methods


def route_of(outcome: object) -> Route:
    route = Route()
    if isinstance(outcome, TaskTimeout):  # It can strike anywhere in a task.
        return route
    response = response_in(outcome)
    if status_of(response) is not None:
        _add_response(route, response)
    if isinstance(outcome, BaseException):
        frames = list(_client_frames(outcome))
        for package, variables in frames:
            _add_frame(route, package, variables)
        if not frames and not came_from_another_process(outcome.__cause__):
            _add_method(route, attribute(outcome, "request", "method"))
    return route


def _client_frames(error: BaseException) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for cause in causes(error):
        for frame, _ in walk_tb(cause.__traceback__):
            if (package := package_of(frame.f_globals.get("__name__"))) in CLIENTS:
                yield package, frame.f_locals


def _add_frame(route: Route, package: str, variables: Mapping[str, Any]) -> None:
    if package == "urllib":
        if get_method := attribute(variables.get("req"), "get_method"):
            _add_method(route, get_method())
        route.answered |= variables.get("code") in _ANSWERING_REDIRECTS
    elif package == "urllib3":
        _add_method(route, variables.get("method"))
        _add_urllib3_history(route, variables.get("retries"))
    elif package in ("requests", "httpx", "httpx2", "aiohttp"):
        _add_method(route, attribute(variables.get("request") or variables.get("req"), "method"))
        _add_history(route, variables.get("history") or variables.get("hist"))
        if status_of(response := variables.get("self")) is not None:  # Its body was being read.
            _add_response(route, response)


def _add_response(route: Route, response: object) -> None:
    _add_method(route, _method_of(response))
    _add_history(route, attribute(response, "history"))
    _add_urllib3_history(route, attribute(response, "retries"))


def _add_history(route: Route, history: object) -> None:
    if isinstance(history, (list, tuple)):
        for response in history:
            _add_method(route, _method_of(response) or _UNKNOWN)
            route.answered |= status_of(response) in _ANSWERING_REDIRECTS


def _add_urllib3_history(route: Route, retries: object) -> None:
    for hop in attribute(retries, "history") or ():
        # urllib3 records a 303 after it has changed the method to GET.
        _add_method(route, _UNKNOWN if hop.status == 303 else hop.method)
        route.answered |= hop.status in _ANSWERING_REDIRECTS


def _method_of(response: object) -> object:
    return (
        attribute(response, "request", "method")  # requests, httpx
        or attribute(response, "request_info", "method")  # aiohttp
        or attribute(response, "_original_response", "_method")  # urllib3
        or attribute(response, "_method")  # http.client
    )


def _add_method(route: Route, method: object) -> None:
    if isinstance(method, str):
        route.methods.add(method.upper())
