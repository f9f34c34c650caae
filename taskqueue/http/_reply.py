"""The server's answer, read from any client's response or error."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ._connection import causes
from ._foreign import attribute, lineage

_NO_CREDIT = "insufficient_quota"


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str] = field(default_factory=dict)  # Names are in lower case.
    aws_code: str | None = None
    out_of_credit: bool = False


def status_of(response: object) -> int | None:
    """The status of a response, or None for anything else, such as a record with a `status` field."""
    if not isinstance(response, BaseException) and attribute(response, "headers") is None:
        return None
    for name in ("status_code", "status"):
        if isinstance(status := attribute(response, name), int):
            return status
    return None


def response_in(outcome: object) -> object:
    """The response that an error carries. Those of urllib and aiohttp stand for it themselves."""
    if isinstance(outcome, BaseException):
        response = attribute(outcome, "response")
        if status_of(response) is not None:
            return response
    return outcome


def read_reply(outcome: object) -> Reply | None:
    """What the server answered, if it did."""
    response = response_in(outcome)
    if (status := status_of(response)) is not None:
        headers = _lower(attribute(response, "headers"))
        return Reply(status, headers, out_of_credit=status >= 400 and _out_of_credit(outcome, response))
    if isinstance(outcome, BaseException):
        return _botocore_reply(outcome) or _exhausted_reply(outcome)
    return None


def _lower(headers: object) -> dict[str, str]:
    items = attribute(headers, "items")
    return {str(name).lower(): str(value).strip() for name, value in items()} if items else {}


def _out_of_credit(outcome: object, response: object) -> bool:
    if isinstance(outcome, BaseException) and _NO_CREDIT in str(attribute(outcome, "body")):
        return True
    # Only a body that the client already holds: the public accessors would wait for the network.
    body = attribute(response, "_content") or attribute(response, "_body")
    return isinstance(body, bytes) and f'"{_NO_CREDIT}"'.encode() in body


def _botocore_reply(error: BaseException) -> Reply | None:
    parsed = attribute(error, "response")
    if not isinstance(parsed, dict):
        return None
    metadata = parsed.get("ResponseMetadata") or {}
    code = (parsed.get("Error") or {}).get("Code")
    return Reply(metadata.get("HTTPStatusCode") or 0, _lower(metadata.get("HTTPHeaders")), code)


def _exhausted_reply(error: BaseException) -> Reply | None:
    """When urllib3's own retries run out, only the status is left, in a message."""
    if {"urllib3.MaxRetryError", "requests.RetryError"}.isdisjoint(lineage(error)):
        return None
    for cause in causes(error):
        if match := re.fullmatch(r"too many (\d{3}) error responses", str(cause)):
            return Reply(int(match[1]))
    return None
