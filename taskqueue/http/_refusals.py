"""Which replies are refusals or faults, and how long they ask us to wait."""

import re
from collections.abc import Container
from typing import NamedTuple

from .._values.outcome import Kind
from ._connection import BROKEN, FINAL, TIMED_OUT, Meaning
from ._json import as_dict, dicts_in, parsed
from ._quotas import lone_reset
from ._reply import Reply
from ._times import number, plausible, seconds_until
from ._wording import Wording, own_fields

REFUSED = Meaning(Kind.REFUSED, may_be_done=False)
SERVER_ERROR = Meaning(Kind.SERVER_ERROR)
_EXHAUSTED = Meaning(Kind.EXHAUSTED, may_pass=False, may_be_done=False)

_BY_STATUS: dict[int, Meaning | None] = {
    **dict.fromkeys(range(500, 600), FINAL),
    **dict.fromkeys((501, 505), None),  # These are answers like a 404, and no fault of the server's.
    429: REFUSED,
    529: REFUSED,
    # nginx refuses with a bare 503, but a gateway also sends one when the server behind it dies halfway.
    503: Meaning(Kind.REFUSED),
    500: SERVER_ERROR,
    **dict.fromkeys((408, 504, 522, 524), TIMED_OUT),
    **dict.fromkeys((502, 520, 521, 523), BROKEN),
}
_REFUSED_WITH_A_WAIT = (403, 413, 503)


class _Sign(NamedTuple):
    """Something in a body that says more than the status does."""

    meaning: Meaning
    statuses: Container[int]
    codes: str = ""  # Error codes, in any case.
    phrase: str = ""  # A pattern, in lower case.
    wait: float | None = None  # If the reply names none.
    domain: str = ""  # It holds only for hosts under this one.


_EVENT = 0  # Stands for the status of an error inside a stream.
_ERRORS = range(400, 600)
_SECONDARY_LIMIT = "secondary rate limit"

# What the general rules of `_wording.py` would miss or get wrong. The first that fits decides.
_SIGNS = (
    # Alibaba has OpenAI's code for spent credit, but means a limit by the second or minute.
    _Sign(_EXHAUSTED, (403, 429), phrase="free allocated quota exceeded"),
    _Sign(REFUSED, (429, _EVENT), phrase="allocated quota exceeded"),
    _Sign(REFUSED, (429, _EVENT), "insufficient_quota", domain=".aliyuncs.com"),
    # Google names a wait of some seconds even for a daily quota.
    _Sign(_EXHAUSTED, (403, 429), phrase=r"quota_?id\W+\w{0,80}perday|limit '[^']{0,80} per day"),
    _Sign(_EXHAUSTED, (403,), phrase=r"youtube\.quota\W+reason\W+quotaexceeded"),
    # Salesforce, whose code for this also stands for too many requests at once.
    _Sign(_EXHAUSTED, (403,), phrase="totalrequests limit exceeded"),
    # One request is larger than the whole limit: OpenAI, Groq, gRPC.
    _Sign(FINAL, (413, 429, _EVENT), "request_too_large", "request too large|message larger than max"),
    # GitHub, which may ban those who go on within a minute.
    _Sign(REFUSED, (403, 429), phrase=_SECONDARY_LIMIT, wait=60.0),
    _Sign(REFUSED, (403,), "RESOURCE_EXHAUSTED"),
    # AWS. Its `LimitExceededException` is a hard quota at many services, so there the message decides.
    _Sign(
        REFUSED,
        _ERRORS,
        "BandwidthLimitExceeded EC2ThrottledException PriorRequestNotComplete "
        "ProvisionedThroughputExceededException RequestLimitExceeded RequestThrottled "
        "RequestThrottledException SlowDown ThrottledException Throttling ThrottlingException "
        "TooManyRequestsException TransactionInProgressException",
    ),
    # OpenAI, Anthropic
    _Sign(REFUSED, (_EVENT,), "rate_limit_error slow_down service_unavailable_error", "overloaded"),
    _Sign(SERVER_ERROR, (_EVENT,), "api_error server_error timeout_error"),
)
# A code is a whole value in JSON or XML, so an error that merely quotes the user's text has none.
_CODE = re.compile(
    r'(?:(?:code|type|reason|status|error)"\s{0,9}:\s{0,9}"|<code>)(?:[\w.]{1,80}#)?(\w{1,60})["<]'
)
_GRAPHQL_REFUSALS = ("RATE_LIMITED", "RATE_LIMIT", "THROTTLED")  # GitHub, Shopify

_MILLISECOND_HEADERS = ("retry-after-ms", "x-ms-retry-after-ms", "x-amz-retry-after")
_WAIT_IN_BODY = re.compile(r"retry_?delay\W{1,20}(?:seconds: )?([0-9]{1,9}(?:\.[0-9]{1,9})?)", re.IGNORECASE)
_ROUNDING = 2.0  # Of a reset and of the `Date` that it is measured from.


def judge(reply: Reply, host: str | None) -> tuple[Meaning | None, float | None]:
    """What the reply means, or None if it is an ordinary answer; and the seconds that it asks us to wait."""
    if reply.status < 400 and not reply.is_event:
        return (REFUSED, refusal_wait(reply)) if _is_graphql_refusal(reply.body) else (None, None)
    sign = _sign_in(reply, host)
    meaning = sign.meaning if sign else _meaning_of_status(reply)
    if sign is None or (meaning is REFUSED and not sign.phrase and not sign.domain):
        meaning = _meaning_of_words(reply, meaning)
    advice = reply.headers.get("x-should-retry", "").lower()
    if advice == "true" and meaning is None:
        meaning = SERVER_ERROR
    if meaning is None or not meaning.may_pass:
        return meaning, None
    if advice in ("true", "false"):
        meaning = meaning._replace(may_pass=advice == "true", may_be_done=False)
    if meaning.kind is not Kind.REFUSED:
        return meaning, _named_wait(reply)
    wait = refusal_wait(reply)
    return meaning, sign.wait if wait is None and sign else wait


def is_global(reply: Reply) -> bool:
    """Whether a refusal holds for all endpoints, as GitHub's secondary limit and Discord's global one do."""
    headers = reply.headers
    is_discords = headers.get("x-ratelimit-global") == "true" or headers.get("x-ratelimit-scope") == "global"
    return is_discords or _SECONDARY_LIMIT in reply.body.lower()


def refusal_wait(reply: Reply) -> float | None:
    """The wait that a refusal names, or else the time until its spent quotas have room."""
    if (named := _named_wait(reply)) is not None:
        return named
    if match := _WAIT_IN_BODY.search(reply.body):  # Google
        return plausible(float(match[1]))
    # A quota with room to spare did not refuse this request, and its reset may be an hour off.
    waits = [
        quota.reset / max(1.0, quota.limit or 1.0) if quota.is_bucket else quota.reset
        for quota in reply.quotas
        if quota.remaining < 1 and quota.reset is not None
    ]
    return max(waits) if waits else lone_reset(reply.headers)


def _meaning_of_status(reply: Reply) -> Meaning | None:
    is_spent = any(quota.remaining < 1 for quota in reply.quotas)
    if reply.status == 403 and is_spent:
        return REFUSED
    has_room = bool(reply.quotas) and not is_spent
    is_refused_by_wait = reply.status in _REFUSED_WITH_A_WAIT or (_may_be_refusal(reply) and not has_room)
    return REFUSED if is_refused_by_wait and _named_wait(reply) is not None else _BY_STATUS.get(reply.status)


def _may_be_refusal(reply: Reply) -> bool:
    """A 404 is an answer, and after a 408 the request may have been carried out."""
    return reply.is_event or (reply.status < 500 and reply.status not in (404, 408))


def _meaning_of_words(reply: Reply, meaning: Meaning | None) -> Meaning | None:
    """`meaning` is what the reply would mean if it said nothing."""
    if not _may_be_refusal(reply):
        return meaning
    words = Wording(reply)
    if meaning is None and words.says_limit_was_reached():
        meaning = REFUSED
    has_wait = _named_wait(reply) is not None or _WAIT_IN_BODY.search(reply.body)
    return _EXHAUSTED if not has_wait and words.says_used_up(is_refusal=meaning is REFUSED) else meaning


def _named_wait(reply: Reply) -> float | None:
    for name in _MILLISECOND_HEADERS:
        milliseconds = number(reply.headers.get(name, ""))
        if milliseconds is not None and (wait := plausible(milliseconds / 1000)) is not None:
            return wait
    wait = seconds_until(reply.headers.get("retry-after", ""), reply.headers)
    if wait is None or reply.status == 429:
        return wait
    # Flask-Limiter and slowapi repeat the window's end as `Retry-After` on every reply.
    resets = (q.reset for q in reply.quotas if q.remaining >= 1 and q.reset is not None and not q.is_bucket)
    return None if any(abs(reset - wait) <= _ROUNDING for reset in resets) else wait


def _sign_in(reply: Reply, host: str | None) -> _Sign | None:
    text = reply.body.lower()
    own = " ".join(own_fields(reply.body)).lower() or text  # Other fields may echo the request.
    codes = {code for code in _CODE.findall(text) if code in own}
    codes.add(reply.headers.get("x-amzn-errortype", "").partition(":")[0].lower())
    status = _EVENT if reply.is_event else reply.status
    name = (host or "").partition(":")[0]
    for sign in _SIGNS:
        if status not in sign.statuses or not name.endswith(sign.domain):
            continue
        if not codes.isdisjoint(sign.codes.lower().split()) or (sign.phrase and re.search(sign.phrase, text)):
            return sign
    return None


def _is_graphql_refusal(body: str) -> bool:
    document = as_dict(parsed(body)) if '"errors"' in body else {}
    errors = dicts_in(document.get("errors"))
    codes = (error.get("type") or as_dict(error.get("extensions")).get("code") for error in errors)
    return not document.get("data") and any(code in _GRAPHQL_REFUSALS for code in codes)
