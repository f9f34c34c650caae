"""What each kind of reply and error is taken to say."""

import errno
import json
import multiprocessing
import socket
import ssl
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import pytest

from taskqueue import Backoff, Retry, TaskTimeout, http_queue
from taskqueue._values.outcome import Kind
from taskqueue.http._rules import HttpRules

from .clients import PATIENCE, Client, sdk_client, send_with
from .fakes import Response
from .server import CUT, DROP, Answer


def read(result, **settings):
    value, error = (None, result) if isinstance(result, Exception) else (result, None)
    return HttpRules(**settings).read_result(value, error, settings.get("idempotent"))


def post(status, body=b"", **headers):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return Response(
        status, {name.replace("_", "-"): str(text) for name, text in headers.items()}, "POST", content
    )


def error(**fields):
    return {"error": fields}


WINDOW = {"X_RateLimit_Remaining": 7, "X_RateLimit_Reset": 3600, "Retry_After": 3599}
PER_DAY = {"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}]}
TOO_LARGE = error(code="rate_limit_exceeded", message="Request too large for gpt on tokens per min")
EMPTY_BUCKET = {
    f"x_ratelimit_{k}_requests": v for k, v in {"limit": 60, "remaining": 0, "reset": "1m"}.items()
}

# A reply to a POST, then its kind, whether it is repeated, and the wait.
REPLIES = {
    "secondary limit": (
        post(403, {"message": "You have exceeded a secondary rate limit"}),
        Kind.REFUSED,
        True,
        60,
    ),
    "secondary limit, timed": (post(403, b"secondary rate limit", Retry_After=5), Kind.REFUSED, True, 5),
    "github graphql": (
        post(200, {"errors": [{"type": "RATE_LIMITED"}]}, X_RateLimit_Remaining=0, X_RateLimit_Reset=9),
        Kind.REFUSED,
        True,
        9,
    ),
    "shopify graphql": (
        post(200, {"errors": [{"extensions": {"code": "THROTTLED"}}]}),
        Kind.REFUSED,
        True,
        None,
    ),
    "graphql with data": (
        post(200, {"data": {"a": 1}, "errors": [{"type": "RATE_LIMITED"}]}),
        Kind.SUCCEEDED,
        False,
        None,
    ),
    "a page about limits": (
        post(200, b'"errors" THROTTLED secondary rate limit'),
        Kind.SUCCEEDED,
        False,
        None,
    ),
    "google": (post(403, error(errors=[{"reason": "userRateLimitExceeded"}])), Kind.REFUSED, True, None),
    "google's wait": (post(429, error(details=[{"retryDelay": "34s"}])), Kind.REFUSED, True, 34),
    "google's day": (post(429, error(details=[PER_DAY, {"retryDelay": "3s"}])), Kind.EXHAUSTED, False, None),
    "google's old day": (
        post(403, error(errors=[{"reason": "dailyLimitExceeded"}])),
        Kind.EXHAUSTED,
        False,
        None,
    ),
    "limits listed": (post(429, b"10 per second and 1000 per day"), Kind.REFUSED, True, None),
    "aws json": (post(400, {"__type": "com.amazon.coral#ThrottlingException"}), Kind.REFUSED, True, None),
    "aws xml": (post(503, b"<Error><Code>SlowDown</Code>", x_amz_retry_after=1500), Kind.REFUSED, True, 1.5),
    "aws header": (post(400, x_amzn_ErrorType="ThrottlingException:http://x/"), Kind.REFUSED, True, None),
    "spend cap": (post(429, error(code="project_spend_limit_exceeded")), Kind.EXHAUSTED, False, None),
    "anthropic's cap": (
        post(429, error(type="rate_limit_error", details={"error_code": "enforced_spend_limit_reached"})),
        Kind.EXHAUSTED,
        False,
        None,
    ),
    "anthropic's credit": (
        post(400, error(message="Your credit balance is too low")),
        Kind.EXHAUSTED,
        False,
        None,
    ),
    "a quoted code": (
        post(400, error(message='Bad: {"code": "insufficient_quota"}')),
        Kind.SUCCEEDED,
        False,
        None,
    ),
    "too large": (post(429, TOO_LARGE, Retry_After=9), Kind.FAILED, False, None),
    "too large for groq": (post(413, TOO_LARGE, Retry_After=9), Kind.FAILED, False, None),
    "413 for now": (post(413, Retry_After=9), Kind.REFUSED, True, 9),
    "413 for good": (post(413), Kind.SUCCEEDED, False, None),
    "an empty bucket": (post(429, **EMPTY_BUCKET), Kind.REFUSED, True, 1),
    "a spent window": (post(429, RateLimit='"a";r=0;t=7, "b";r=5;t=900'), Kind.REFUSED, True, 7),
    "a wait of centuries": (post(429, Retry_After=900_000_000), Kind.REFUSED, True, None),
    "flask's 404": (post(404, **WINDOW), Kind.SUCCEEDED, False, None),
    "flask's 403": (post(403, **WINDOW), Kind.SUCCEEDED, False, None),
    "flask's 500": (post(500, **WINDOW), Kind.SERVER_ERROR, False, None),
    "told to retry": (post(409, x_should_retry="true"), Kind.SERVER_ERROR, True, None),
    "told not to": (post(429, x_should_retry="false"), Kind.REFUSED, False, None),
    "502": (post(502), Kind.UNREACHABLE, False, None),
    "504": (post(504), Kind.TIMED_OUT, False, None),
    "521": (post(521), Kind.UNREACHABLE, False, None),
    "522": (post(522), Kind.TIMED_OUT, False, None),
    "507": (post(507), Kind.FAILED, False, None),
    "a returned 401": (post(401), Kind.SUCCEEDED, False, None),
}


@pytest.mark.parametrize("name", REPLIES)
def test_a_reply(name):
    response, *expected = REPLIES[name]
    outcome = read(response)
    assert [outcome.kind, outcome.is_repeatable, outcome.wait] == expected
    assert outcome.value is response and outcome.error is None


@pytest.mark.parametrize(
    ("status", "headers", "kind"), [(401, {}, Kind.UNAUTHORIZED), (404, {"Retry-After": "3599"}, Kind.FAILED)]
)
def test_a_raised_status_holds_nothing(server, status, headers, kind):
    url = server.script(Answer(status, headers)).url
    outcome = read(Client.named("httpx-raising").outcome("GET", url))
    assert (outcome.kind, outcome.wait, outcome.is_repeatable) == (kind, None, False)


def test_every_clients_lost_connection_is_known(client, server, refusing_url):
    for url in (refusing_url, server.script(DROP).url, server.script(CUT).url):
        outcome = read(client.outcome("GET", url))
        assert outcome.kind is Kind.UNREACHABLE
        assert outcome.host in (url.split("/")[2], None)  # Not every error names it.


def caused(outer, inner):
    outer.__cause__ = inner
    return outer


def foreign(module, name, **fields):
    """An error of an SDK that is not installed."""
    made = type(name, (Exception,), {"__module__": module})()
    vars(made).update(fields)
    return made


def test_connection_errors_are_sorted_by_meaning():
    httpx, aiohttp = pytest.importorskip("httpx"), pytest.importorskip("aiohttp")
    aws, urllib3 = pytest.importorskip("botocore.exceptions"), pytest.importorskip("urllib3.exceptions")
    reset, no_socket = ConnectionResetError(), OSError(errno.EMFILE, "Too many open files")
    bad_record = ssl.SSLError(1, "[SSL: DECRYPTION_FAILED_OR_BAD_RECORD_MAC]")
    unsent, if_safe, never = (True, True), (True, False), (False, False)
    table = [
        (httpx.PoolTimeout(""), Kind.CLIENT_BUSY, unsent),
        (urllib3.EmptyPoolError(None, ""), Kind.CLIENT_BUSY, unsent),
        (caused(httpx.ConnectError(""), no_socket), Kind.CLIENT_BUSY, unsent),
        (no_socket, Kind.CLIENT_BUSY, if_safe),
        (httpx.ReadTimeout(""), Kind.TIMED_OUT, if_safe),
        (TaskTimeout(), Kind.TIMED_OUT, if_safe),
        (aiohttp.SocketTimeoutError(), Kind.TIMED_OUT, if_safe),
        (caused(httpx.ConnectError(""), ssl.SSLCertVerificationError("certificate")), Kind.FAILED, never),
        (httpx.ConnectError("[SSL: CERTIFICATE_VERIFY_FAILED]"), Kind.FAILED, never),
        (caused(httpx.ConnectError(""), ssl.SSLEOFError()), Kind.UNREACHABLE, unsent),
        (
            caused(httpx.ReadError(""), ssl.SSLError(1, "[SSL] record layer failure")),
            Kind.UNREACHABLE,
            if_safe,
        ),
        (bad_record, Kind.UNREACHABLE, if_safe),
        (aws.SSLError(endpoint_url="", error=urllib3.SSLError(bad_record)), Kind.UNREACHABLE, if_safe),
        (httpx.ProxyError("502 Bad Gateway"), Kind.UNREACHABLE, unsent),
        (httpx.ProxyError("407 Proxy Authentication Required"), Kind.FAILED, never),
        (
            aws.EndpointConnectionError(endpoint_url="", error=aiohttp.ClientOSError()),
            Kind.UNREACHABLE,
            if_safe,
        ),
        (aws.EndpointConnectionError(endpoint_url="", error=socket.gaierror()), Kind.UNREACHABLE, unsent),
        (
            aws.ProxyConnectionError(proxy_url="", error=urllib3.ProxyError("", reset)),
            Kind.UNREACHABLE,
            if_safe,
        ),
        (caused(foreign("groq", "APIConnectionError"), httpx.ConnectError("")), Kind.UNREACHABLE, unsent),
        (foreign("groq", "APITimeoutError"), Kind.TIMED_OUT, if_safe),
        (foreign("azure.core", "ServiceRequestError"), Kind.UNREACHABLE, unsent),
        (foreign("azure.core", "ServiceRequestError", inner_exception=reset), Kind.UNREACHABLE, if_safe),
        (foreign("stripe", "RateLimitError", http_status=429, headers={}), Kind.REFUSED, unsent),
        (foreign("google.api_core", "GoogleAPICallError", code=429), Kind.REFUSED, unsent),
    ]
    for failure, kind, retried in table:
        repeats = tuple(read(failure, idempotent=safe).is_repeatable for safe in (True, False))
        assert (read(failure).kind, repeats) == (kind, retried), repr(failure)


@pytest.mark.parametrize("package", ["openai", "anthropic"])
@pytest.mark.parametrize(
    ("code", "kind", "repeated"),
    [
        ("overloaded_error", Kind.REFUSED, True),
        ("api_error", Kind.SERVER_ERROR, False),
        ("invalid_request_error", Kind.FAILED, False),
    ],
)
def test_an_error_event_inside_a_stream(server, package, code, kind, repeated):
    sdk = pytest.importorskip(package)
    event = f"event: error\ndata: {json.dumps(error(type=code, message='No'))}\n\n".encode()
    url = server.script(Answer(200, {"Content-Type": "text/event-stream"}, event)).url
    with sdk_client(sdk, url) as llm, pytest.raises(sdk.APIError) as caught:
        create = llm.chat.completions.create if package == "openai" else llm.messages.create
        list(create(model="test", max_tokens=1, messages=[], stream=True))
    outcome = read(caught.value)
    assert (outcome.kind, outcome.is_repeatable, outcome.method) == (kind, repeated, "POST")


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("name", ["httpx-raising", "requests-raising", "openai", "urllib"])
def test_a_refusal_crosses_a_process_pool(server, pool, name):
    original = Client.named(name).outcome("POST", server.script(429).url)
    endpoint = server.script(Answer(429, {"Retry-After": "0.01"}))
    with http_queue(rate=None, retry=Retry(1, backoff=Backoff.fixed(0)), executor=pool) as queue:
        failure = queue.add(send_with, name, "POST", endpoint.url).exception(PATIENCE)
    assert (type(failure), endpoint.hits, read(failure).wait) == (type(original), 2, 0.01)
    assert "429" in str(failure)


@pytest.mark.parametrize(
    ("answer", "kind", "wait"),
    [
        (True, Kind.REFUSED, 3),
        (7, Kind.REFUSED, 7),
        (timedelta(seconds=8), Kind.REFUSED, 8),
        (False, Kind.SUCCEEDED, None),
        (None, Kind.SUCCEEDED, None),
    ],
)
def test_the_users_own_refusal(answer, kind, wait):
    outcome = read(post(202, Retry_After=3), throttled=lambda _: answer)
    assert (outcome.kind, outcome.wait, outcome.is_repeatable) == (kind, wait, kind is Kind.REFUSED)


def test_the_users_rule_sees_values_errors_and_their_responses():
    assert read({"slow": True}, throttled=lambda value: value["slow"]).kind is Kind.REFUSED
    assert read(KeyError(), throttled=lambda failure: isinstance(failure, KeyError)).kind is Kind.REFUSED
    raised = foreign("sdk", "Error", response=post(420))
    assert read(raised, throttled=lambda response: response.status_code == 420).kind is Kind.REFUSED


def test_a_rule_that_raises_changes_nothing_and_is_logged_once(logged):
    rules = HttpRules(throttled=lambda _: 1 / 0)
    assert [rules.read_result(post(status), None, None).kind for status in (200, 429)] == [
        Kind.SUCCEEDED,
        Kind.REFUSED,
    ]
    assert len(logged()) == 1


@pytest.mark.parametrize("name", ["httpx", "requests"])
def test_a_method_crosses_a_process_pool(server, pool, name):
    Client.named(name)
    getting = server.script(DROP, 200)
    posting = server.script(DROP, 200)
    with http_queue(rate=None, retry=Retry(1, backoff=Backoff.fixed(0)), executor=pool) as queue:
        queue.add(send_with, name, "GET", getting.url).result(PATIENCE)
        assert queue.add(send_with, name, "POST", posting.url).exception(PATIENCE)
    assert (getting.hits, posting.hits) == (2, 1)


@pytest.mark.parametrize("wrap", [lambda it: ("id", it), lambda it: {"id": 1, "response": it}])
def test_a_refusal_beside_other_values(wrap):
    assert (read(wrap(post(429))).kind, read(wrap(post(200))).kind) == (Kind.REFUSED, Kind.SUCCEEDED)
    assert read([post(201), post(429)]).kind is Kind.SUCCEEDED


@pytest.mark.parametrize(("status", "kind"), [(429, Kind.REFUSED), (500, Kind.FAILED)])
def test_an_error_of_the_users_own_does_not_hide_a_refusal(status, kind):
    outcome = read(caused(LookupError(), foreign("sdk", "Error", response=post(status))))
    assert (outcome.kind, outcome.is_repeatable) == (kind, status == 429)


def test_botocore_shows_its_method(server, queue):
    session, config = pytest.importorskip("botocore.session"), pytest.importorskip("botocore.config")
    endpoint = server.script(Answer(500, body=b""), 200)
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "region_name": "test"}
    settings = config.Config(retries={"total_max_attempts": 1}, proxies={})
    s3 = session.get_session().create_client("s3", endpoint_url=endpoint.url, config=settings, **keys)
    assert queue.add(s3.get_object, Bucket="bucket", Key="key").result(PATIENCE)["Body"].read() == b"{}"
    s3.close()
