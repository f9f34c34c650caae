"""httplib2. `_conn_request` is one attempt, below its cache, challenges and redirects. It reads the body."""

from collections.abc import Callable
from functools import partial
from http.client import HTTPSConnection
from types import ModuleType
from typing import Any

from .._reply import MOST_BODY
from .._wanted import carrier_for, host_at, is_carried, may_be_wanted
from .exchange import Release
from .plain import Answer, BlockingExchange, Request
from .wrapping import wrap_method


def wrap(module: ModuleType) -> None:
    wrap_method(module.Http, "_conn_request", _through_a_queue)


def _through_a_queue(conn_request: Any) -> Any:
    def wrapper(http: Any, connection: Any, path: str, method: str, body: Any, headers: Any) -> Any:
        scheme = "https" if isinstance(connection, HTTPSConnection) else "http"
        host = host_at(scheme, connection.host, connection.port) if may_be_wanted() else None
        carrier = carrier_for(host)
        if carrier is None or is_carried(host, "httplib2"):
            return conn_request(http, connection, path, method, body, headers)
        send = partial(conn_request, http, connection, path, method, body, headers)
        request = Request(method, f"{scheme}://{host}{path}", headers)
        return carrier.send_blocking(_Exchange(send, connection, request, path, body)).result

    return wrapper


class _Exchange(BlockingExchange):
    library = "httplib2"

    def __init__(
        self, send: Callable[[], Any], connection: Any, request: Request, path: str, body: Any
    ) -> None:
        super().__init__(request, path, body)
        self._send = send
        self._connection = connection

    async def send(self) -> Answer:
        try:
            response, content = self._send()
        except BaseException:
            self._connection.close()
            raise
        return Answer(response.status, response, (response, content), content[:MOST_BODY])

    async def peek(self, response: Answer) -> Answer:
        return response

    async def discard(self, response: Answer) -> None:
        """It holds no connection."""

    def is_open(self, response: Answer) -> bool:
        return False

    def hand_over(self, response: Answer, release: Release) -> None:
        release()
