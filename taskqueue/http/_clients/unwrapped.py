"""Requests that no queue can carry: those of plain `http.client`, or of an SDK's own copy of urllib3.

A task that sends such a request counts as one call, and is run again if that is refused. But once a server
has carried out a POST or the like for the task, another run would repeat that. So the task is told of it.
"""

from types import ModuleType
from typing import Any

from ..._runners.running import enclosing
from .._route import IDEMPOTENT_METHODS
from .wrapping import wrap_method


def wrap(http_client: ModuleType) -> None:
    wrap_method(http_client.HTTPResponse, "begin", _read_headers)


def _read_headers(begin: Any, response: Any) -> None:
    begin(response)
    if response.status < 400 and response._method not in IDEMPOTENT_METHODS:
        for _, attempt, _ in enclosing():
            attempt.has_side_effects = True
