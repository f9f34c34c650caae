"""`urllib.request`. A handler's `do_open` is one attempt, below redirects, challenges and errors."""

import copy
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any
from urllib.error import URLError

from .._body import Body, Source
from .._foreign import host_of
from .._wanted import carrier_for, may_be_wanted
from .http_client import ResponseSource, has_unread_body, response_from, twin_reading
from .plain import Answer, BlockingExchange, Request, path_and_query
from .wrapping import wrap_method


def wrap(module: ModuleType) -> None:
    wrap_method(module.AbstractHTTPHandler, "do_open", _through_a_queue)


def _through_a_queue(do_open: Any, /, handler: Any, http_class: Any, req: Any, **options: Any) -> Any:
    host = host_of(req.full_url) if may_be_wanted() else None
    carrier = carrier_for(host, sent_by=_Exchange.library)
    if carrier is None:
        return do_open(handler, http_class, req, **options)
    send = partial(do_open, handler, http_class, **options)
    return carrier.send(_Exchange(send, req)).result


class _Exchange(BlockingExchange):
    library = "urllib"

    def __init__(self, send: Callable[[Any], Any], request: Any) -> None:
        plain = Request(request.get_method(), request.full_url, dict(request.header_items()))
        super().__init__(plain, path_and_query(request.full_url), request.data)
        self._send = send
        self._request = request

    async def send(self) -> Answer:
        request = self._request
        if self.more_headers:
            request = copy.copy(request)
            request.headers = {**request.headers, **self.more_headers}
        response = self._send(request)
        return Answer(response.status, response.headers, response)

    def tap(self, response: Answer, body_of: Callable[[Source], Body]) -> Body | None:
        if not has_unread_body(response.result):
            return None
        body = body_of(ResponseSource(response.result))
        response.result = twin_reading(response.result, body, checks_length=True)
        return body

    def holding(self, response: Answer, start: bytes) -> Answer:
        response._content = start
        return response

    def response_from(self, headers: dict[str, str], body: bytes) -> Answer:
        response: Any = response_from(headers, body)
        response.url = self._request.full_url
        response.msg = response.reason
        return Answer(response.status, response.headers, response)

    async def discard(self, response: Answer) -> None:
        response.result.close()

    def connection_error(self) -> tuple[type[Exception], dict[str, Any]]:
        return URLError, {"reason": "the queue has given up"}
