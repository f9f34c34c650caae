"""`urllib.request`. A handler's `do_open` is one attempt, below redirects, challenges and errors."""

import copy
import io
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from .._foreign import host_of
from .._reply import MOST_BODY
from .._wanted import carrier_for, is_carried, may_be_wanted
from .exchange import Release
from .plain import Answer, BlockingExchange, Request, Rest, path_and_query, release_after
from .wrapping import wrap_method


def wrap(module: ModuleType) -> None:
    wrap_method(module.AbstractHTTPHandler, "do_open", _through_a_queue)


def _through_a_queue(do_open: Any) -> Any:
    def wrapper(handler: Any, http_class: Any, req: Any, **options: Any) -> Any:
        host = host_of(req.full_url) if may_be_wanted() else None
        carrier = carrier_for(host)
        if carrier is None or is_carried(host, "urllib"):
            return do_open(handler, http_class, req, **options)
        send = partial(do_open, handler, http_class, req, **options)
        return carrier.send_blocking(_Exchange(send, req)).result

    return wrapper


class _Exchange(BlockingExchange):
    library = "urllib"

    def __init__(self, send: Callable[[], Any], request: Any) -> None:
        plain = Request(request.get_method(), request.full_url, dict(request.header_items()))
        super().__init__(plain, path_and_query(request.full_url), request.data)
        self._send = send
        self._source: Any = None  # The response that has the connection.

    async def send(self) -> Answer:
        response = self._source = self._send()
        return Answer(response.status, response.headers, response)

    async def peek(self, response: Answer) -> Answer:
        result = response.result
        if not self.is_open(response):
            return response
        source = self._source = copy.copy(result)
        rest = Rest(source.read, source.close, MOST_BODY)
        response._content = rest.start
        result.fp = io.BufferedReader(rest)
        result.chunked = False
        return response

    async def discard(self, response: Answer) -> None:
        response.result.close()

    def is_open(self, response: Answer) -> bool:
        return getattr(self._source, "fp", None) is not None and self._source.length != 0

    def hand_over(self, response: Answer, release: Release) -> None:
        release_after(self._source, ("_close_conn",), release)
        self._source = None
