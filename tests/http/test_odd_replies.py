"""Odd, huge and malformed headers and bodies: nothing raises, stalls, or holds the queue without cause."""

import logging
import math
import random

import pytest

from taskqueue._values.outcome import Kind
from taskqueue.http._rules import HttpRules

from .fakes import Response
from .test_quotas import DIALECTS
from .test_reading import REPLIES

YEAR = 366 * 86400
GOOD_HEADERS = [pair for headers, _ in DIALECTS.values() for pair in headers.items()]
GOOD_BODIES = [response._content for response, *_ in REPLIES.values() if response._content]
NAMES = sorted(
    {name for name, _ in GOOD_HEADERS} | {"Date", "Retry-After", "retry-after-ms", "x-should-retry"}
)
NONSENSE = [
    *(
        "",
        " ",
        "-1",
        "-0.5",
        "nan",
        "inf",
        "1e999",
        "0x10",
        "soon",
        "\x00",
        "\ud800",
        "\N{SUPERSCRIPT TWO}",
        "٣",
    ),
    *("9" * 20, "9" * 5000, "99999999999d", '"', ";" * 900, '"a' * 450, "=", "/", "1/0x", "s", "1s" * 400),
    *(
        "0000-00-00T00:00Z",
        "9999-12-31T23:59:59Z",
        "2023-11-14T22:13+99:99",
        "Fri, 31 Dec 99999 23:59:59 GMT",
    ),
]
# Each would take minutes in a reader that is quadratic, or that looks at all of a body.
HUGE_BODIES = [
    piece * (4_000_000 // len(piece))
    for piece in (
        b"[",
        b'"code":',
        b" ",
        b"\xff",
        b"quotaId a",
        b"limit '",
        b"retryDelay",
        b'{"errors":"THROTTLED"',
    )
]


def mangled(draw, text):
    cut = draw.randint(0, len(text))
    other = draw.choice(NONSENSE)
    other = other if isinstance(text, str) else other.encode(errors="replace")
    return draw.choice([text, text[:cut], text[cut:], text[:cut] + other + text[cut:], text * 3, other])


@pytest.fixture
def read(caplog):
    """The rules catch their own errors, so look for those in the log."""
    with caplog.at_level(logging.DEBUG, "taskqueue"):
        yield lambda response: HttpRules().read_result(response, None, None)
    assert [record for record in caplog.get_records("call") if "as HTTP" in record.getMessage()] == []


@pytest.mark.parametrize("seed", range(4))
def test_whatever_is_read_makes_sense(read, seed):
    draw = random.Random(seed)
    for _ in range(1000):
        headers = {name: mangled(draw, text) for name, text in draw.sample(GOOD_HEADERS, draw.randint(0, 25))}
        headers |= {draw.choice(NAMES): mangled(draw, draw.choice(GOOD_HEADERS)[1]) for _ in range(3)}
        status = draw.choice([200, 204, 301, 400, 403, 404, 413, 429, 500, 503, 0, -1, 999])
        outcome = read(Response(status, headers, "GET", mangled(draw, draw.choice(GOOD_BODIES))))
        assert outcome.wait is None or (0 <= outcome.wait < 2 * YEAR and outcome.kind is not Kind.SUCCEEDED)
        assert (outcome.kind is not Kind.SUCCEEDED) or status not in (429, 500, 503)
        for quota in outcome.quotas:
            assert math.isfinite(quota.remaining) and 0 <= quota.remaining <= (quota.limit or math.inf)
            assert quota.limit != 0 and quota.window != 0
            assert 0 <= (quota.reset or 0) < 2 * YEAR and 0 <= (quota.window or 0) < 2 * YEAR


@pytest.mark.parametrize(
    ("status", "kind"),
    [(200, Kind.SUCCEEDED), (403, Kind.SUCCEEDED), (429, Kind.REFUSED), (500, Kind.SERVER_ERROR)],
)
def test_nonsense_says_no_more_than_the_status(read, status, kind):
    draw = random.Random(status)
    for body in [
        *HUGE_BODIES,
        *(body[:60_000] for body in HUGE_BODIES),
        *(draw.randbytes(99) for _ in range(200)),
    ]:
        outcome = read(Response(status, {name: draw.choice(NONSENSE) for name in NAMES}, "GET", body))
        assert (outcome.kind, outcome.wait or 0, outcome.quotas) == (kind, 0, ())


@pytest.mark.parametrize(
    "headers",
    [5, [1], {1: 2}, {b"\xff": None}, {f"ratelimit-remaining-{n}": "1" for n in range(9999)}],
    ids=type,
)
def test_odd_headers_leave_the_status_its_meaning(read, headers):
    outcome = read(Response(429, headers))
    assert outcome.kind is Kind.REFUSED and len(outcome.quotas) < 20
