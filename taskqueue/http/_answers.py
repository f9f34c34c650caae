"""Reading the body of a model's reply, whichever service has sent it, and whether or not it is streamed."""

import base64
import json
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any

EVENT_STREAM = "text/event-stream"
_AWS_EVENT_STREAM = "application/vnd.amazon.eventstream"
_JSON_LINES = ("application/x-ndjson", "application/jsonl", "application/stream+json")

_END_OF_EVENT = re.compile(r"\r\n\r\n|\n\n|\r\r")
_DATA_LINE = re.compile(r"^data:(.*)", re.MULTILINE)
_AWS_PRELUDE = struct.Struct(">III")  # The lengths of a message and of its headers, and a checksum.
_AWS_TRAILER = 4

PREAMBLE = ("ping", "response.created", "response.in_progress")  # These come before the model is asked.
_DONE = "[DONE]"
_FINAL_TYPES = ("message_stop", "response.completed", "response.incomplete", "message-end", "stream-end")
_FINAL_FIELDS = ("done", "stopReason", "amazon-bedrock-invocationMetrics")
_FAILED_TYPES = ("error", "response.failed")
# A piece of a stream that has none of these does not hold its final event.
MAY_BE_FINAL = re.compile(rb"\[DONE\]|message_stop|response\.(?:in)?complete")


def media_type_of(headers: Mapping[str, str]) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()


def is_stream(media_type: str) -> bool:
    return media_type in (EVENT_STREAM, _AWS_EVENT_STREAM, *_JSON_LINES)


def parsed(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def server_sent_events(text: str) -> Iterator[Any]:
    """The data of each whole event."""
    for event in _END_OF_EVENT.split(text)[:-1]:
        if lines := _DATA_LINE.findall(event):
            data = "".join(lines).strip()
            yield {"done": True} if data == _DONE else parsed(data)


def documents_in(media_type: str, body: bytes) -> list[dict[str, Any]]:
    """One for each event of a stream, or else the body's own."""
    documents: Any
    if media_type == EVENT_STREAM:
        documents = server_sent_events(body.decode(errors="replace") + "\n\n")
    elif media_type == _AWS_EVENT_STREAM:
        documents = _aws_events(body)
    elif media_type in _JSON_LINES:
        documents = map(parsed, body.splitlines())
    else:
        document = parsed(body)
        documents = document if isinstance(document, list) else [document]  # Google may stream an array.
    return [it for it in documents if isinstance(it, dict)]


def _aws_events(body: bytes) -> Iterator[Any]:
    start = 0
    while start + _AWS_PRELUDE.size <= len(body):
        size, headers_size, _ = _AWS_PRELUDE.unpack_from(body, start)
        payload_start = start + _AWS_PRELUDE.size + headers_size
        headers = body[start + _AWS_PRELUDE.size : payload_start]
        start += max(size, _AWS_PRELUDE.size)
        if start > len(body) or b":event-type" not in headers:
            yield {"error": "it is cut short, or is an exception"}
            return
        document = parsed(body[payload_start : start - _AWS_TRAILER])
        inner = document.get("bytes") if isinstance(document, dict) else None
        try:
            yield parsed(base64.b64decode(inner)) if isinstance(inner, str) else document
        except ValueError:
            yield None


def is_good_answer(media_type: str, body: bytes, has_ended: bool) -> bool:
    """Whether it is whole and holds no error. `has_ended` says that the server has ended the body."""
    if not is_stream(media_type):
        # An answer may be many megabytes of embeddings, so it is parsed only if it may hold an error.
        may_be_failed = b'"error' in body or b'"failed"' in body
        is_whole = has_ended and body.rstrip().endswith((b"}", b"]"))
        return is_whole and not (may_be_failed and any(map(_is_failed, documents_in(media_type, body))))
    documents = documents_in(media_type, body)
    # Some gateways send no final event after the one that says why the model stopped.
    is_whole = any(_is_final(it) or (has_ended and _of_choices(it, "finish_reason")) for it in documents)
    return (is_whole or _have_all_candidates_ended(documents)) and not any(map(_is_failed, documents))


def begins_with_error(media_type: str, body: bytes) -> bool:
    """Then the model was never asked. A stream may first say that it has begun."""
    documents = documents_in(media_type, body)
    return any(map(_is_failed, documents[: 1 + sum(it.get("type") in PREAMBLE for it in documents)]))


def _is_final(event: dict[str, Any]) -> bool:
    is_named_so = (event.get("type") or event.get("event_type")) in _FINAL_TYPES
    return is_named_so or any(map(event.get, _FINAL_FIELDS))


def _have_all_candidates_ended(documents: list[dict[str, Any]]) -> bool:
    """Google sends no final event, and may stream several answers side by side."""
    candidates = [it for document in documents for it in _choices_in(document, "candidates")]
    ended = {str(it.get("index", 0)) for it in candidates if it.get("finishReason")}
    return bool(ended) and all(str(it.get("index", 0)) in ended for it in candidates)


def _is_failed(document: dict[str, Any]) -> bool:
    if document.get("error") or document.get("errors") or document.get("type") in _FAILED_TYPES:
        return True
    has_failed_choice = _of_choices(document, "error") or "error" in _of_choices(document, "finish_reason")
    return bool(has_failed_choice) or document.get("status") == "failed"


def _of_choices(document: dict[str, Any], field: str) -> list[object]:
    return [it[field] for it in _choices_in(document, "choices") if it.get(field)]


def _choices_in(document: dict[str, Any], name: str) -> list[dict[str, Any]]:
    found = document.get(name)
    return [it for it in found if isinstance(it, dict)] if isinstance(found, list) else []
