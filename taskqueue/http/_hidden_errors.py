"""Errors that come inside a 200, and which replies must be read ahead to find them.

A gateway to models answers 200 early, and gives the real status later as its error's code. A model's stream
may begin with an error. A wiki turns a request away with a 200 that has `Retry-After` and only an error.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ._answers import EVENT_STREAM, PREAMBLE, media_type_of, parsed, server_sent_events
from ._clients.exchange import Exchange
from ._reply import MOST_BODY, Reply
from ._route import Route

ERROR_TELLTALE = b'"error'  # A short body without this has no error in it.

_ERROR_STATUS = re.compile(r"[45]\d\d")
_NOT_DATA = ("error", "errors", "warnings", "usage")
_ANSWERS = ("content", "text", "tool_calls", "function_call")


def is_all_we_read(start: bytes) -> bool:
    return len(start) >= MOST_BODY


def how_far_to_peek(
    exchange: Exchange, headers: Mapping[str, str], is_for_model: bool, has_own_rule: bool
) -> Callable[[bytes], bool] | None:
    """For a 200 that may hide an error: a function that says whether enough of its start has been read."""
    media_type = media_type_of(headers)
    if media_type == EVENT_STREAM and is_for_model:
        # Compressed events cannot be told apart, and waiting for more would hold up the first.
        return bool if headers.get("content-encoding") and not exchange.decodes else _has_first_event
    if not media_type.endswith(("/json", "+json")):
        return None
    # Google streams a model's answer as one JSON array.
    has_gateway = exchange.path.endswith("/completions") or (is_for_model and "stream" not in exchange.path)
    if has_own_rule or has_gateway or "retry-after" in headers:
        return _has_first_document
    is_graphql = b'"query"' in exchange.body() or "graphql" in str(exchange.request.url).lower()
    return _has_first_document if is_graphql and not exchange.is_for_sdk else None


def error_inside(reply: Reply, route: Route) -> Reply:
    """The reply that the error in a 200 stands for, or else the same reply."""
    if reply.status != 200 or reply.is_event:
        return reply
    if route.is_for_model and media_type_of(reply.headers) == EVENT_STREAM:
        error = _error_of_event(next(_events(reply.body), None))
    else:
        document = parsed(reply.body) if ERROR_TELLTALE.decode() in reply.body else {}
        error = _lone_error(document)
        if error and len(document) > 1 and not (route.is_for_model or "retry-after" in reply.headers):
            return reply  # It may be the record of a job that has failed.
    if not error:
        return reply
    body = json.dumps({"error": error})
    code = str(error.get("code")) if isinstance(error, dict) else ""
    if route.method == "POST" and _ERROR_STATUS.fullmatch(code):
        return replace(reply, status=int(code), body=body)
    if route.is_for_model or "retry-after" in reply.headers:
        return replace(reply, body=body, is_event=True)
    return reply


def _has_first_document(start: bytes) -> bool:
    """Some servers stream a document on each line, and the caller must not wait for the later ones."""
    line, line_break, _ = start.lstrip().partition(b"\n")
    return is_all_we_read(start) or (bool(line_break) and parsed(line) is not None)


def _has_first_event(start: bytes) -> bool:
    return is_all_we_read(start) or any(True for _ in _events(start.decode(errors="replace")))


def _events(text: str) -> Iterator[object]:
    """The data of each whole event, without those that say nothing of the answer."""
    events = server_sent_events(text)
    return (it for it in events if not (isinstance(it, dict) and it.get("type") in PREAMBLE))


def _error_of_event(data: Any) -> object:
    kind = data.get("type") if isinstance(data, dict) else None
    if kind == "response.failed":
        response = data.get("response")
        return (isinstance(response, dict) and response.get("error")) or {"code": "server_error"}
    return data.get("error", data) if kind == "error" else _lone_error(data)


def _lone_error(document: Any) -> object:
    """The error of a document that has nothing else to give, apart from labels and an empty message."""
    if not isinstance(document, dict):
        return None
    error = document.get("error") or document.get("errors")
    for name, value in document.items():
        if name == "choices" and isinstance(value, list) and all(map(_is_empty_choice, value)):
            error = error or next((choice.get("error") for choice in value), None)
        elif (
            value and name not in _NOT_DATA and (isinstance(value, list | dict) or name in ("data", "result"))
        ):
            return None
    return error


def _is_empty_choice(choice: object) -> bool:
    if not isinstance(choice, dict):
        return False
    parts = (choice, choice.get("message"), choice.get("delta"))
    return not any(isinstance(part, dict) and any(map(part.get, _ANSWERS)) for part in parts)
