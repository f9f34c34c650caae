"""The server's answer, read from any client's response or error."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice

from .._servers.outcome import Quota
from .._support.objects import attribute
from ._connection import causes, grpc_never_connected
from ._foreign import lineage
from ._json import as_dict
from ._quotas import stated_quotas

MOST_BODY = 64 * 1024  # Refusals are short, so no more of a body is looked at.
_MOST_HEADERS = 500
_LONGEST_HEADER = 1000
_MOST_PARTS = 2000  # Of a body that is held in pieces, or already parsed.

_STATUS_FIELDS = ("status_code", "status")
_ERROR_STATUS_FIELDS = (*_STATUS_FIELDS, "http_status")
# Where the errors of SDKs keep the body, as text or parsed.
_ERROR_BODY_FIELDS = ("body", "http_body", "content", "data")
_GRPC_STATUSES = {"RESOURCE_EXHAUSTED": 429, "UNAVAILABLE": 503}


@dataclass(slots=True)
class Reply:
    status: int
    headers: Mapping[str, str] = field(default_factory=dict)  # Names are in lower case.
    body: str = ""
    quotas: tuple[Quota, ...] = ()  # Those that its headers state.
    is_event: bool = False  # The status was 200, and the body is an error that came inside that.
    sent: tuple[object, ...] = ()  # The request's address and body, as far as they are known.


def status_of(response: object) -> int | None:
    """The status of a response, or None for anything else, such as a record with a `status` field."""
    is_error = isinstance(response, BaseException)
    if not is_error and attribute(response, "headers") is None:
        return None
    for name in _ERROR_STATUS_FIELDS if is_error else _STATUS_FIELDS:
        if isinstance(status := attribute(response, name), int):
            return status
    return None


def response_in(result: object) -> object:
    """The response that an error carries. Those of urllib and aiohttp stand for it themselves."""
    if isinstance(result, BaseException):
        response = attribute(result, "response")
        if status_of(response) is not None:
            return response
    return result


def read_reply(result: object) -> Reply | None:
    """What the server answered, if it did. `result` was returned or raised."""
    response = response_in(result)
    status = status_of(response)
    if status is None:
        return _reply_without_status(result) if isinstance(result, BaseException) else None
    headers = lower_headers(
        attribute(response, "headers")
        or attribute(response, "resp")  # Google's discovery client
        or attribute(response, "meta", "headers")  # Elasticsearch
    )
    is_event = status < 300 and _is_stream_error(result)
    body = "" if is_event else held_body(response).decode(errors="replace")
    if not body and isinstance(result, BaseException):
        body = _error_body(result)
    return Reply(status, headers, body, stated_quotas(headers), is_event, _sent_for(response))


def _sent_for(response: object) -> tuple[object, ...]:
    request = attribute(response, "request")
    url = attribute(request, "url") or attribute(response, "url")
    return url, attribute(request, "_content") or attribute(request, "body")


def lower_headers(headers: object) -> dict[str, str]:
    """Any client's headers, with repeated ones joined by commas."""
    lowered: dict[str, str] = {}
    try:
        raw = getattr(headers, "raw", None)  # httpx decodes slowly.
        for name, value in islice(raw if type(raw) is list else attribute(headers, "items")(), _MOST_HEADERS):
            name = header_text(name).lower()
            value = header_text(value).strip()
            if name in lowered:
                value = f"{lowered[name]}, {value}"
            if len(value) <= _LONGEST_HEADER:
                lowered[name] = value
    except Exception:  # No headers, or odd ones. The status still counts.
        pass
    return lowered


def header_text(part: object) -> str:
    return part.decode("latin-1") if isinstance(part, bytes) else str(part)


def held_body(response: object, most: int | None = MOST_BODY) -> bytes:
    """The start of a body that the client already holds. The public accessors would wait for the network."""
    body = attribute(response, "_content") or attribute(response, "_body")
    if body is None and "aiohttp.ClientResponse" in lineage(response):
        body = b"".join(islice(attribute(response, "content", "_buffer") or (), 4 if most else None))
    return body[:most] if isinstance(body, bytes) else b""


def _error_body(error: object) -> str:
    texts = (_as_text(attribute(error, name)) for name in _ERROR_BODY_FIELDS)
    return next(filter(None, texts), "")


def _as_text(body: object) -> str:
    if isinstance(body, bytes):
        return body[:MOST_BODY].decode(errors="replace")
    if isinstance(body, (dict, list)):
        try:
            body = "".join(islice(json.JSONEncoder(default=str).iterencode(body), _MOST_PARTS))
        except (TypeError, ValueError, RecursionError):
            return ""
    return body[:MOST_BODY] if isinstance(body, str) else ""


def _is_stream_error(error: object) -> bool:
    """openai, anthropic and the SDKs built like them raise an error event as one of these."""
    names = {name.partition(".")[2] for name in lineage(error)}
    return (
        "APIError" in names and "APIResponseValidationError" not in names and bool(attribute(error, "body"))
    )


def _reply_without_status(error: BaseException) -> Reply | None:
    classes = lineage(error)
    if _is_stream_error(error):
        return Reply(200, body=_error_body(error), is_event=True)
    if isinstance(parsed := attribute(error, "response"), dict):  # botocore
        metadata = as_dict(parsed.get("ResponseMetadata"))
        status = metadata.get("HTTPStatusCode")
        headers = lower_headers(metadata.get("HTTPHeaders"))
        body = _as_text(parsed.get("Error"))
        status = status if isinstance(status, int) and status >= 400 else 400
        return Reply(status, headers, body, stated_quotas(headers))
    if "google.GoogleAPICallError" in classes and isinstance(code := attribute(error, "code"), int):
        return Reply(int(code), body=_as_text(str(error)))
    if "grpc.RpcError" in classes and not grpc_never_connected(error):
        status = _GRPC_STATUSES.get(attribute(error, "code")().name)
        return None if status is None else Reply(status, body=_as_text(attribute(error, "details")()))
    if "urllib3.MaxRetryError" in classes or "requests.RetryError" in classes:
        # When urllib3's own retries run out, only the status is left, in a message.
        for cause in causes(error):
            if match := re.fullmatch(r"too many (\d{3}) error responses", str(cause)):
                return Reply(int(match[1]))
    return None
