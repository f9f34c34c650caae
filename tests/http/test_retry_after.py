import time
from collections.abc import Iterator
from email.utils import formatdate

import pytest

from taskqueue.http import retry_after

from .clients import Client
from .fakes import Response
from .server import Answer, Server

DATE = "Sun, 06 Nov 1994 08:49:37 GMT"
LATER_DATE, LATER_EPOCH = "Tue, 14 Nov 2023 22:13:20 GMT", 1_700_000_000


@pytest.fixture
def far_from_greenwich() -> Iterator[None]:
    if not hasattr(time, "tzset"):
        pytest.skip("the time zone cannot be changed here")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "NPT-5:45")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("headers", "delay"),
    [
        ({"Retry-After": "7"}, 7),
        ({"RETRY-AFTER": " 1.5 "}, 1.5),
        ({"retry-after": "0", "X-RateLimit-Reset": "9"}, 0),
        ({"Retry-After": "7, 7"}, 7),
        ({"Retry-After": "7", "retry-after-ms": "250"}, 0.25),
        ({"Retry-After": "7", "X-MS-Retry-After-MS": "250"}, 0.25),
        ({"Retry-After": "7", "retry-after-ms": "soon"}, 7),
        ({"Retry-After": "soon", "X-RateLimit-Reset": "9"}, 9),
        ({"RateLimit-Reset": "9"}, 9),
        ({"X-RateLimit-Reset": str(LATER_EPOCH + 30), "Date": LATER_DATE}, 30),
        ({"RateLimit-Reset": str(LATER_EPOCH - 30), "Date": LATER_DATE}, 0),
        ({"X-Rate-Limit-Reset": str(LATER_EPOCH * 1000 + 500), "Date": LATER_DATE}, 0.5),
        ({"X-RateLimit-Reset": "Sun, 06 Nov 1994 08:49:47 GMT", "Date": DATE}, 10),
        ({"X-RateLimit-Reset": "3000", "X-RateLimit-Remaining": "4000"}, None),
        ({"Retry-After": DATE}, 0),
        ({"Retry-After": DATE, "Date": LATER_DATE}, 0),
        ({}, None),
    ],
)
def test_headers(headers: dict[str, str], delay: float | None) -> None:
    assert retry_after(Response(429, headers)) == delay


@pytest.mark.usefixtures("far_from_greenwich")
@pytest.mark.parametrize("case", [str, str.lower, str.upper])
@pytest.mark.parametrize(
    "date",
    [
        "Sun, 06 Nov 1994 08:51:37 GMT",
        "Sunday, 06-Nov-94 08:51:37 GMT",
        "Sun Nov  6 08:51:37 1994",
        "Sun, 06 Nov 1994 10:51:37 +0200",
    ],
)
def test_a_date_is_measured_against_the_servers(date: str, case: type[str]) -> None:
    assert retry_after(Response(429, {"Retry-After": case(date), "Date": DATE})) == 120


@pytest.mark.usefixtures("far_from_greenwich")
@pytest.mark.parametrize("date", [{}, {"Date": "today"}])
def test_our_clock_stands_in_for_a_missing_date(date: dict[str, str]) -> None:
    headers = {"Retry-After": formatdate(time.time() + 1000, usegmt=True)} | date
    assert retry_after(Response(429, headers)) == pytest.approx(1000, abs=100)


@pytest.mark.parametrize("name", ["Retry-After", "retry-after-ms", "X-RateLimit-Reset"])
@pytest.mark.parametrize(
    "text",
    ["", "-5", "nan", "inf", "1e999", "in a bit", "9" * 400, "\N{SUPERSCRIPT TWO}", DATE.replace("06", "66")],
    ids=lambda text: text[:12],
)
def test_nonsense_is_ignored(name: str, text: str) -> None:
    assert retry_after(Response(429, {name: text})) is None


def test_a_reset_header_counts_only_on_a_throttle() -> None:
    assert retry_after(Response(500, {"X-RateLimit-Reset": "9"})) is None
    assert retry_after(Response(403, {"X-RateLimit-Reset": "9"})) is None
    assert retry_after(Response(403, {"X-RateLimit-Reset": "9", "X-RateLimit-Remaining": "0"})) == 9
    assert retry_after(Response(500, {"Retry-After": "9"})) == 9


def test_every_clients_headers_are_read(client: Client, server: Server) -> None:
    endpoint = server.script(Answer(429, {"rEtRy-aFtEr": "Sun Nov  6 08:51:37 1994", "date": DATE}))
    assert retry_after(client.outcome("GET", endpoint.url)) == 120
