"""Reading the body of a model's reply, whichever service has sent it, and whether or not it is streamed."""

import base64
import json
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from ._json import Document, as_dict, dicts_in, parsed

EVENT_STREAM = "text/event-stream"
AWS_EVENT_STREAM = "application/vnd.amazon.eventstream"
_JSON_LINES = ("application/x-ndjson", "application/jsonl", "application/stream+json")

_END_OF_EVENT = re.compile(r"\r\n\r\n|\n\n|\r\r")
_DATA_LINE = re.compile(r"^data:(.*)", re.MULTILINE)
_AWS_PRELUDE = struct.Struct(">III")  # The lengths of a message and of its headers, and a checksum.
_AWS_TRAILER = 4
_LONG_BODY = 100_000
_USAGE_FIELD = re.compile(rb'"(?:usage|usageMetadata)"\s*:\s*')

_PREAMBLE = ("ping", "response.created", "response.in_progress")  # These come before the model is asked.
_FIRST_TYPES = ("message_start", "response.created", "message-start")
_CHOICE_FIELDS = ("choices", "candidates")
# An event that has all the fields of one of these sets is a piece of an answer.
_PIECE_FIELDS = (
    {"done", "created_at"},  # Ollama
    {"role", "p"},  # The first event of Bedrock's Converse, which pads each with a `p`,
    {"contentBlockIndex"},  # and its later ones.
    {"messageStart"},  # Nova
    {"generation", "stop_reason"},  # Llama
    {"outputText", "completionReason"},  # Titan
)
_FINAL_TYPES = ("message_stop", "response.completed", "response.incomplete", "message-end", "stream-end")
_FINAL_FIELDS = (
    *("done", "stopReason", "messageStop", "stop_reason", "completionReason"),
    "amazon-bedrock-invocationMetrics",
)
_REASON_FIELDS = ("finish_reason", "finishReason", "stop_reason")  # Each says why a choice has ended.
# A piece of a stream that has none of these does not hold its final event.
MAY_BE_FINAL = re.compile(rb"\[DONE\]|message_stop|response\.(?:in)?complete")


class ModelReply:
    """A 200, as far as it has come. Its body is decoded, and the names of its headers are in lower case.

    Attributes:
        documents: One for each event of a stream, or else the body's own.
    """

    def __init__(self, headers: Mapping[str, str], body: bytes, request_body: bytes) -> None:
        self._request_body = request_body
        self.headers = headers
        self.body = body
        self.is_stream = is_stream(headers)
        self.documents = list(_documents_in(media_type_of(headers), body))

    def is_good(self, has_ended: bool) -> bool:
        """Whether it is whole and holds no error. `has_ended` says that the body has come to a proper end."""
        return self._is_whole(has_ended) and not any(map(_is_failed, self.documents))

    def _is_whole(self, has_ended: bool) -> bool:
        if not self.is_stream:
            return has_ended and self.body.rstrip().endswith((b"}", b"]"))
        if any(map(_is_final, self.documents)):
            return True
        # Google never sends a final event, so nothing is missing if its stream breaks at that point.
        is_googles = any("candidates" in it for it in self.documents)
        return (has_ended or is_googles) and _have_all_choices_ended(self.documents, self._request_body)

    def is_in_mid_answer(self) -> bool:
        """Whether it is the stream of a known service, and has begun an answer but has ended none."""
        events = self.documents if self.is_stream else []
        return any(map(_begins_an_answer, events)) and not any(map(_ends_an_answer, events))

    def begins_with_error(self) -> bool:
        """Then the model was never asked."""
        return _is_failed(as_dict(first_after_preamble(self.documents)))


def media_type_of(headers: Mapping[str, str]) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()


def is_stream(headers: Mapping[str, str]) -> bool:
    return media_type_of(headers) in (EVENT_STREAM, AWS_EVENT_STREAM, *_JSON_LINES)


def server_sent_events(text: str) -> Iterator[Document]:
    """The data of each whole event."""
    for event in _END_OF_EVENT.split(text)[:-1]:
        if lines := _DATA_LINE.findall(event):
            data = "".join(lines).strip()
            yield {"done": True} if data == "[DONE]" else as_dict(parsed(data))


def first_after_preamble(events: Iterable[Document]) -> Document | None:
    return next((it for it in events if it.get("type") not in _PREAMBLE), None)


def error_in(document: Document) -> object:
    """The error that a document or an event states, whatever else it holds."""
    if document.get("type") == "response.failed":
        return as_dict(document.get("response")).get("error") or {"code": "server_error"}
    if document.get("type") == "error":
        return document.get("error") or document
    of_choices = (choice.get("error") for choice in _choices_in(document))
    return next(filter(None, (document.get("error"), document.get("errors"), *of_choices)), None)


def _documents_in(media_type: str, body: bytes) -> Iterable[Document]:
    if media_type == EVENT_STREAM:
        return server_sent_events(body.decode(errors="replace") + "\n\n")
    if media_type == AWS_EVENT_STREAM:
        return _aws_events(body)
    if media_type in _JSON_LINES:
        return map(as_dict, map(parsed, body.splitlines()))
    document = _abridged(body) or parsed(body)
    return dicts_in(document) or [as_dict(document)]  # Google may stream an array.


def _abridged(body: bytes) -> Document | None:
    """Embeddings may be many megabytes long. If those hold no error, only the usage at their end is read."""
    if len(body) > _LONG_BODY and b'"error' not in body and b'"failed"' not in body:
        with suppress(ValueError, RecursionError):  # There is no such field, or its value is no JSON.
            *_, last = _USAGE_FIELD.finditer(body, len(body) - _LONG_BODY)
            return {"usage": json.JSONDecoder().raw_decode(body[last.end() :].decode())[0]}
    return None


def _aws_events(body: bytes) -> Iterator[Document]:
    start = 0
    while start + _AWS_PRELUDE.size <= len(body):
        size, headers_size, _ = _AWS_PRELUDE.unpack_from(body, start)
        payload_start = start + _AWS_PRELUDE.size + headers_size
        headers = body[start + _AWS_PRELUDE.size : payload_start]
        start += max(size, _AWS_PRELUDE.size)
        if start > len(body) or b":event-type" not in headers:
            yield {"error": "it is cut short, or is an exception"}
            return
        document = as_dict(parsed(body[payload_start : start - _AWS_TRAILER]))
        with suppress(KeyError, TypeError, ValueError):  # Only some events wrap the model's own.
            document = as_dict(parsed(base64.b64decode(document["bytes"])))
        yield document


def _is_final(event: Document) -> bool:
    is_named_so = (event.get("type") or event.get("event_type")) in _FINAL_TYPES
    return is_named_so or any(map(event.get, _FINAL_FIELDS))


def _begins_an_answer(event: Document) -> bool:
    is_a_piece = any(map(event.get, _CHOICE_FIELDS)) or any(it <= event.keys() for it in _PIECE_FIELDS)
    return is_a_piece or event.get("type") in _FIRST_TYPES


def _ends_an_answer(event: Document) -> bool:
    return _is_final(event) or _is_failed(event) or any(map(_has_ended, _choices_in(event)))


def _has_ended(choice: Document) -> bool:
    return any(map(choice.get, _REASON_FIELDS))


def _have_all_choices_ended(events: list[Document], request_body: bytes) -> bool:
    """A model may stream several answers, side by side or one after another."""
    choices = [choice for event in events for choice in _choices_in(event)]
    begun = {str(it.get("index", 0)) for it in choices}
    ended = {str(it.get("index", 0)) for it in choices if _has_ended(it)}
    return bool(ended) and ended == begun and len(ended) >= _choices_asked_for(as_dict(parsed(request_body)))


def _choices_asked_for(request: Document) -> int:
    """A completion may have a list of prompts. A list of numbers is the tokens of one."""
    each = request.get("n") or as_dict(request.get("generationConfig")).get("candidateCount")
    prompt = request.get("prompt")
    prompts = sum(not isinstance(it, int) for it in prompt) if isinstance(prompt, list) else 1
    return max(1, prompts) * (each if isinstance(each, int) else 1)


def _is_failed(document: Document) -> bool:
    reasons = [choice.get("finish_reason") for choice in _choices_in(document)]
    return bool(error_in(document)) or "error" in reasons or document.get("status") == "failed"


def _choices_in(document: Document) -> list[Document]:
    """Google calls them candidates. Anthropic has only one, of which each event has a `delta`."""
    return dicts_in(document.get("choices") or document.get("candidates") or [document.get("delta")])
