"""httplib2. `_conn_request` is one attempt, below its cache, challenges and redirects. It reads the body."""

from collections.abc import Callable
from http.client import HTTPSConnection
from selectors import EVENT_READ, DefaultSelector
from socket import socket
from types import ModuleType
from typing import Any

import httplib2

from .._wanted import carrier_for, host_at, may_be_wanted
from .plain import Answer, BlockingExchange, Request
from .wrapping import wrap_method


def wrap(module: ModuleType) -> None:
    wrap_method(module.Http, "_conn_request", _through_a_queue)


def _through_a_queue(
    conn_request: Any, http: Any, connection: Any, path: str, method: str, body: Any, headers: Any
) -> Any:
    scheme = "https" if isinstance(connection, HTTPSConnection) else "http"
    host = host_at(scheme, connection.host, connection.port) if may_be_wanted() else None
    carrier = carrier_for(host, sent_by=_Exchange.library)
    if carrier is None:
        return conn_request(http, connection, path, method, body, headers)

    def send() -> Any:
        return conn_request(http, _OneAttempt(connection), path, method, body, headers)

    request = Request(method, f"{scheme}://{host}{path}", headers)
    return carrier.send(_Exchange(send, connection, request, path, body)).result


class _OneAttempt:
    """Stands for a connection. httplib2 would send any request again, unseen, if it gets no answer."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._error: Exception | None = None
        if _is_stale(connection.sock):  # That is what its second try is for.
            connection.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def getresponse(self) -> Any:
        try:
            return self._connection.getresponse()
        except Exception as error:
            self._error = error
            raise

    def connect(self) -> None:
        if self._error is not None:
            raise self._error
        self._connection.connect()


def _is_stale(sock: object) -> bool:
    """An idle socket has something to read only if the server has hung up."""
    if not isinstance(sock, socket):
        return False
    with DefaultSelector() as selector:
        selector.register(sock, EVENT_READ)
        return bool(selector.select(0))


class _Exchange(BlockingExchange):
    """httplib2 has read a body by the time it gives the response, so one that breaks off is retried whole."""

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
        return Answer(response.status, response, (response, content), content)

    def response_from(self, headers: dict[str, str], body: bytes) -> Answer:
        response = httplib2.Response(headers)
        return Answer(response.status, response, (response, body))

    def connection_error(self) -> tuple[type[Exception], dict[str, Any]]:
        return ConnectionRefusedError, {}
