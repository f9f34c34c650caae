"""Every dialect in which servers state their limits."""

import pytest

from taskqueue._servers.outcome import Quota
from taskqueue._values.outcome import Kind
from taskqueue.http._rules import HttpRules

from .fakes import Response
from .server import Answer

DATE, NOW = "Tue, 14 Nov 2023 22:13:20 GMT", 1_700_000_000


def fields(prefix, suffix="", **values):
    return {f"{prefix}{name.replace('_', '-')}{suffix}": str(value) for name, value in values.items()}


DIALECTS = {
    "github": (
        fields("X-RateLimit-", Limit=5000, Remaining=4999, Reset=NOW + 600, Used=1, Resource="core"),
        [Quota("core", 4999, 5000, 600, is_named=True)],
    ),
    "okta": (fields("X-Rate-Limit-", Limit=60, Remaining=0, Reset=NOW + 9), [Quota("requests", 0, 60, 9)]),
    "discord": (
        fields("X-RateLimit-", Limit=5, Remaining=1, Reset=NOW + 1.75, Reset_After=1.25, Bucket="abc"),
        [Quota("abc", 1, 5, 1.25, is_named=True)],
    ),
    "reddit": (fields("x-ratelimit-", remaining="598.0", reset=240), [Quota("requests", 598, None, 240)]),
    "kong": (
        fields("RateLimit-", Limit=6, Remaining=4, Reset=47)
        | fields("X-RateLimit-", "-Hour", Limit=9, Remaining=7),
        [Quota("requests", 4, 6, 47), Quota("hour", 7, 9, window=3600)],
    ),
    "envoy": (
        fields("x-ratelimit-", limit="1000, 10;w=1, 1000;w=3600", remaining=3, reset=50),
        [Quota("requests", 3, 1000, 50, 3600)],
    ),
    "gitlab": (fields("RateLimit-", Limit=60, Remaining=5, Reset=NOW + 30), [Quota("requests", 5, 60, 30)]),
    "atlassian": (
        fields("X-RateLimit-", Limit=60, Remaining=5, Reset="2023-11-14T22:15Z"),
        [Quota("requests", 5, 60, 100)],
    ),
    "a zone": (
        fields("X-RateLimit-", Remaining=5, Reset="2023-11-14T21:43:30.5-00:30"),
        [Quota("requests", 5, None, 10.5)],
    ),
    "openai": (
        fields("x-ratelimit-", "-requests", limit=500, remaining=499, reset="125ms")
        | fields("x-ratelimit-", "-tokens", limit=9000, remaining=10, reset="6m0.5s"),
        [
            Quota("requests", 499, 500, 0.125, None, True),
            Quota("tokens", 10, 9000, 360.5, None, True, "tokens"),
        ],
    ),
    "azure, unknown": (
        fields("x-ratelimit-", "-requests", limit=-1, remaining=-1, reset=0)
        | fields("x-ratelimit-", "-tokens", remaining=0, reset=0),
        [],
    ),
    "anthropic": (
        fields("anthropic-ratelimit-input-tokens-", limit=8000, remaining=7000, reset="2023-11-14T22:13:28Z"),
        [Quota("input-tokens", 7000, 8000, 8, None, True, "input_tokens")],
    ),
    "draft 7": (
        {"RateLimit": "limit=100, remaining=50, reset=5", "RateLimit-Policy": "100;w=60"},
        [Quota("requests", 50, 100, 5, 60)],
    ),
    "draft 8": (
        {
            "RateLimit": '"burst";r=50;t=30, "a,day"; r=900; t=7000',
            "RateLimit-Policy": '"a,day";q=1000;w=86400, "burst";q=100;w=60;pk=:YQ==:',
        },
        [Quota("burst", 50, 100, 30, 60), Quota("a,day", 900, 1000, 7000, 86400)],
    ),
    "draft 8, in flight": (
        {"RateLimit": '"a";r=1', "RateLimit-Policy": '"a";q=5;qu="concurrent-requests"'},
        [],
    ),
    "hugging face": (
        {"RateLimit": '"api";r=50;t=30', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'},
        [Quota("api", 50, 500, 30, 300)],
    ),
    "draft 12": ({"RateLimit": '"api";a=50;w=30'}, [Quota("api", 50, None, 30)]),
    "docker hub": (
        fields("ratelimit-", limit="100;w=21600", remaining="76;w=21600"),
        [Quota("requests", 76, 100, None, 21600)],
    ),
    "shopify": ({"X-Shopify-Shop-Api-Call-Limit": "32/40"}, [Quota("requests", 8, 40, is_bucket=True)]),
    "two dialects at once": (
        fields("X-RateLimit-", Limit=9, Remaining=5, Reset=NOW + 3)
        | {"RateLimit": "limit=9, remaining=5, reset=3"},
        [Quota("requests", 5, 9, 3)],
    ),
    "more left than there is": (
        fields("RateLimit-", Limit=5, Remaining=9, Reset=3),
        [Quota("requests", 9, None, 3)],
    ),
    "a reset in ten years": (
        fields("RateLimit-", Remaining=0, Reset=NOW + 315_000_000),
        [Quota("requests", 0)],
    ),
    "a limit of nothing": (fields("RateLimit-", Limit=0, Remaining=0, Reset=60), []),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_dialect(dialect):
    headers, quotas = DIALECTS[dialect]
    outcome = HttpRules().read_result(Response(200, headers | {"Date": DATE}), None, None)
    assert (outcome.kind, outcome.wait, list(outcome.quotas)) == (Kind.SUCCEEDED, None, quotas)


@pytest.mark.parametrize("status", [200, 404, 429])
@pytest.mark.parametrize("stated", [True, False])
def test_every_client_shows_its_quotas(client, server, status, stated):
    headers = fields("X-RateLimit-", Limit=9, Remaining=5, Reset=3) if stated else {}
    result = client.outcome("GET", server.script(Answer(status, headers)).url)
    outcome = HttpRules().read_result(
        *((None, result) if isinstance(result, Exception) else (result, None)), None
    )
    assert outcome.status == status
    assert outcome.quotas == ((Quota("requests", 5, 9, 3),) if stated else ())
