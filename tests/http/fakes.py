"""A response for the rules that no client affects."""

from dataclasses import dataclass, field
from types import SimpleNamespace


@dataclass
class Response:
    status_code: int
    headers: dict[str, str] = field(default_factory=dict)
    method: str = "GET"
    _content: bytes = b""
    host: str = "api.example"

    @property
    def request(self) -> object:
        return SimpleNamespace(method=self.method, url=f"https://user:SECRET@{self.host}/SECRET?key=SECRET")


class ConnectError(ConnectionRefusedError):
    """A client's error for a refused connection. A bare `ConnectionRefusedError` would be the task's own."""

    __module__ = "httpx"
