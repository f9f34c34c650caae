"""Which requests led to a response or an error, as far as that object shows.

The queue knows this of every request that it carries, and leaves a note of it on the error. For any other, a
response knows its method and its redirects, but an error often does not. The method is then unknown, and the
request is not repeated.
"""

from typing import NamedTuple

from .._support.objects import attribute
from ._connection import causes
from ._foreign import host_of, lineage
from ._json import as_dict
from ._reply import response_in, status_of

IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})
# After 307 and 308 the request is still to be carried out; after these it may have been.
_ANSWERING_REDIRECTS = (301, 302, 303)
_NOTE = "_taskqueue_route"


class Route(NamedTuple):
    """Attributes:
    method: That of the last request.
    is_idempotent: That request and any that were redirected to it are known to be safe to repeat.
    was_answered: One of those earlier requests may have been carried out.
    is_for_model: It is known to be a call of a model.
    """

    method: str | None
    host: str | None
    is_idempotent: bool
    was_answered: bool = False
    is_for_model: bool = False


def note_route(error: BaseException, route: Route) -> None:
    vars(error)[_NOTE] = route


def route_of(result: object) -> Route:
    chain = causes(result)
    for link in chain:
        if isinstance(noted := attribute(link, _NOTE), Route):
            return noted
    response = response_in(result)
    history = attribute(response, "history") or attribute(response, "retries", "history")
    earlier = history if isinstance(history, list | tuple) else ()
    statuses = [status_of(hop) or attribute(hop, "status") for hop in earlier]
    method = next(filter(None, map(_method_in, (response, *chain))), None)
    # urllib3 records a 303 only after it has changed the method to GET.
    methods = [
        None if attribute(hop, "redirect_location") and hop.status == 303 else _method_in(hop)
        for hop in earlier
    ]
    host = next(filter(None, map(_host_in, (response, *chain))), None)
    was_answered = any(status in _ANSWERING_REDIRECTS for status in statuses)
    return Route(method, host, IDEMPOTENT_METHODS.issuperset([method, *methods]), was_answered)


def _method_in(thing: object) -> str | None:
    places = (
        attribute(thing, "request", "method"),  # requests, httpx
        attribute(thing, "request_info", "method"),  # aiohttp
        attribute(thing, "method"),
    )
    return next((method.upper() for method in places if isinstance(method, str)), None)


def _host_in(thing: object) -> str | None:
    # In that one error, urllib3's `pool` is a connection, and warns when it is read.
    pool = None if "urllib3.NewConnectionError" in lineage(thing) else attribute(thing, "pool")
    urls = (
        attribute(thing, "request", "url"),
        attribute(thing, "request_info", "url"),
        attribute(thing, "url"),
        as_dict(attribute(thing, "kwargs")).get("endpoint_url"),  # botocore
        pool and "{}://{}:{}".format(*(attribute(pool, name) for name in ("scheme", "host", "port"))),
    )
    return next(filter(None, map(host_of, urls)), None)
