"""Errors that come inside a 200, and which replies must be read ahead to find them.

A gateway to models answers 200 early, and gives the real status later as its error's code. A model's stream
may begin with an error. A wiki turns a request away with a 200 that has `Retry-After` and only an error.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ._answers import EVENT_STREAM, error_in, first_after_preamble, media_type_of, server_sent_events
from ._clients.exchange import Exchange
from ._json import Document, as_dict, dicts_in, parsed
from ._quotas import TELLTALE
from ._reply import MOST_BODY, Reply
from ._route import Route

_ERROR_TELLTALE = b'"error'  # A short body without this has no error in it.
_QUOTA_TELLTALE = TELLTALE.encode()
_ERROR_STATUS = re.compile(r"[45]\d\d")
_NOT_DATA = ("error", "errors", "warnings", "usage")
_ANSWERS = ("content", "text", "tool_calls", "function_call")


def says_no_more(response: Any) -> bool:
    """A quick look at a good response: it states no quota or wait, and holds no refusal in its body."""
    if hasattr(response.headers, "_list"):  # httpx decodes slowly.
        for _, name, _ in response.headers._list:
            if _QUOTA_TELLTALE in name or name == b"retry-after":
                return False
    elif TELLTALE in "".join(response.headers).lower() or "retry-after" in response.headers:
        return False
    body = getattr(response, "_content", None) or b""
    return len(body) > MOST_BODY or _ERROR_TELLTALE not in body


def how_far_to_peek(
    exchange: Exchange, status: int, headers: Mapping[str, str], *, is_for_model: bool, has_own_rule: bool
) -> Callable[[bytes], bool] | None:
    """For a reply that may hold an error: a function that says whether enough of its start has been read.

    Most good replies are not read ahead, as that would delay a caller who streams.
    """
    if status != 200:
        return _is_all_we_read if status >= 400 else None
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
    may_be_refused = route.is_for_model or "retry-after" in reply.headers
    if route.is_for_model and media_type_of(reply.headers) == EVENT_STREAM:
        error = error_in(as_dict(_first_event(reply.body)))
    else:
        document = as_dict(parsed(reply.body)) if _ERROR_TELLTALE.decode() in reply.body else {}
        may_be_record = len(document) > 1 and not may_be_refused  # Such as that of a job that has failed.
        error = None if may_be_record or _has_data(document) else error_in(document)
    if not error:
        return reply
    body = json.dumps({"error": error})
    code = str(as_dict(error).get("code"))
    if route.method == "POST" and _ERROR_STATUS.fullmatch(code):
        return replace(reply, status=int(code), body=body)
    return replace(reply, body=body, is_event=True) if may_be_refused else reply


def _is_all_we_read(start: bytes) -> bool:
    return len(start) >= MOST_BODY


def _has_first_document(start: bytes) -> bool:
    """Some servers stream a document on each line, and the caller must not wait for the later ones."""
    line, line_break, _ = start.lstrip().partition(b"\n")
    return _is_all_we_read(start) or (bool(line_break) and parsed(line) is not None)


def _has_first_event(start: bytes) -> bool:
    return _is_all_we_read(start) or _first_event(start.decode(errors="replace")) is not None


def _first_event(text: str) -> Document | None:
    return first_after_preamble(server_sent_events(text))


def _has_data(document: Document) -> bool:
    """Whether it has more to give than an error, labels and an empty message."""
    return any(_is_data(name, value) for name, value in document.items() if value and name not in _NOT_DATA)


def _is_data(name: str, value: object) -> bool:
    if name == "choices" and (choices := dicts_in(value)):
        return any(map(_has_answer, choices))
    return isinstance(value, list | dict) or name in ("data", "result")


def _has_answer(choice: Document) -> bool:
    parts = dicts_in([choice, choice.get("message"), choice.get("delta")])
    return any(any(map(part.get, _ANSWERS)) for part in parts)
