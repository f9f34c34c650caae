import asyncio
import errno
import socket
import ssl
import subprocess
import sys
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import pytest

from taskqueue import Failure, TaskFailed, TaskTimeout
from taskqueue._values.outcome import Kind
from taskqueue.http import is_throttled, is_transient, retry_after
from taskqueue.http._classify import read_outcome

from .clients import Client
from .fakes import Response
from .server import DROP, Answer, Server

ALWAYS, IF_SAFE, NEVER = (True, True), (True, False), (False, False)


def verdict(outcome: object) -> tuple[bool, bool]:
    """Whether it is retried where a repeat is safe, and where it is not."""
    return is_transient(outcome, idempotent=True), is_transient(outcome, idempotent=False)


@pytest.mark.parametrize(
    ("status", "headers", "throttled", "retried"),
    [
        (429, {}, True, ALWAYS),
        (529, {}, True, ALWAYS),
        (503, {"Retry-After": "0"}, True, ALWAYS),
        (503, {"Retry-After": "later"}, True, IF_SAFE),
        (503, {"X-RateLimit-Reset": "1"}, True, IF_SAFE),
        (503, {}, True, IF_SAFE),
        (403, {"X-RateLimit-Remaining": "0"}, True, ALWAYS),
        (403, {"RateLimit-Remaining": "0"}, True, ALWAYS),
        (403, {"Retry-After": "60"}, True, ALWAYS),
        (403, {"X-RateLimit-Remaining": "12"}, False, NEVER),
        (500, {"Retry-After": "1"}, False, IF_SAFE),
        *[(status, {}, False, IF_SAFE) for status in (408, 500, 502, 504)],
        *[(status, {"X-RateLimit-Remaining": "0"}, False, NEVER) for status in (200, 400, 404, 409, 501)],
    ],
)
def test_statuses(status: int, headers: dict[str, str], throttled: bool, retried: tuple[bool, bool]) -> None:
    assert is_throttled(Response(status, headers)) is throttled
    assert verdict(Response(status, headers)) == retried


@pytest.mark.parametrize("method", ["GET", "head", "OPTIONS", "PUT", "DELETE", "POST", "PATCH", "LOCK"])
def test_the_method_decides_by_default(method: str) -> None:
    assert is_transient(Response(500, method=method)) is (method not in ("POST", "PATCH", "LOCK"))


def test_every_form_of_a_failure_is_read() -> None:
    response = Response(429, {"Retry-After": "3"})
    error: Any = Exception()
    error.response = response
    for form in (
        response,
        error,
        Failure(None, response, 1),
        Failure(error, None, 1),
        TaskFailed("", response),
    ):
        assert (is_throttled(form), is_transient(form), retry_after(form)) == (True, True, 3)


class Broken(Exception):
    def __getattr__(self, name: str) -> Any:
        raise RuntimeError(name)


def error_with(**attributes: object) -> Exception:
    error = Exception()
    vars(error).update(attributes)
    return error


def circular_error() -> Exception:
    error = urllib.error.URLError("")
    error.reason = error
    return error


@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        lambda: 429,
        lambda: {"status": 429},
        lambda: SimpleNamespace(status=429),
        lambda: Failure(None, False, 1),
        lambda: KeyError("id"),
        lambda: FileNotFoundError(errno.ENOENT, "missing"),
        lambda: urllib.error.URLError("unknown url type"),
        lambda: error_with(response=None, headers=None, request=None),
        lambda: error_with(response={"Error": None, "ResponseMetadata": None}),
        lambda: error_with(response={"Error": "text"}),
        lambda: error_with(status="429"),
        Broken,
        circular_error,
    ],
)
def test_anything_else_is_nothing_to_act_on(make: Any) -> None:
    assert (is_throttled(make()), verdict(make()), retry_after(make())) == (False, NEVER, None)


def test_a_status_is_enough() -> None:
    headless: Any = None
    with urllib.error.HTTPError("http://127.0.0.1/", 429, "", headless, None) as bare:
        for error in (bare, error_with(status_code=429, response=None, headers=None)):
            assert (is_throttled(error), is_transient(error), retry_after(error)) == (True, True, None)


@pytest.mark.parametrize(
    ("error", "retried"),
    [
        (ConnectionRefusedError(), ALWAYS),
        (urllib.error.URLError(socket.gaierror(socket.EAI_AGAIN, "try again")), ALWAYS),
        (urllib.error.URLError(OSError(errno.ENETUNREACH, "unreachable")), IF_SAFE),
        (urllib.error.URLError(ssl.SSLEOFError()), IF_SAFE),
        (urllib.error.URLError(ssl.SSLCertVerificationError()), NEVER),
        (ConnectionResetError(), IF_SAFE),
        (asyncio.TimeoutError(), IF_SAFE),
        (TaskTimeout(), IF_SAFE),
    ],
    ids=repr,
)
def test_errors_that_name_no_method(error: Exception, retried: tuple[bool, bool]) -> None:
    assert verdict(error) == retried
    assert is_transient(error) is (retried == ALWAYS)
    assert not is_throttled(error)


@pytest.mark.parametrize("package", ["httpx", "httpx2"])
def test_httpx_errors_made_by_hand(package: str) -> None:
    httpx = pytest.importorskip(package)
    assert verdict(httpx.ConnectTimeout("")) == verdict(httpx.PoolTimeout("")) == ALWAYS
    assert verdict(httpx.UnsupportedProtocol("")) == verdict(httpx.LocalProtocolError("")) == NEVER
    assert not is_transient(httpx.ReadTimeout(""))
    assert is_transient(httpx.ReadTimeout("", request=httpx.Request("GET", "http://127.0.0.1/")))
    assert is_throttled(httpx.Response(429))
    assert is_transient(httpx.Response(429))


def test_an_error_of_the_users_own_is_final_whatever_caused_it() -> None:
    error = LookupError("no such user")
    error.__cause__ = ConnectionRefusedError()
    assert verdict(error) == NEVER


def test_a_tls_mismatch_is_final(client: Client, server: Server) -> None:
    error = client.outcome("GET", server.script(200).url.replace("http:", "https:"))
    assert isinstance(error, Exception)
    assert verdict(error) == NEVER


def test_running_out_of_credit_is_final(client: Client, server: Server) -> None:
    if client.name in ("urllib", "aiohttp-raising"):
        pytest.skip("the error is raised before the body is read")
    body = b'{"error": {"type": "insufficient_quota", "code": "insufficient_quota"}}'
    outcome = client.outcome("POST", server.script(Answer(429, {}, body)).url)
    assert (is_throttled(outcome), verdict(outcome), retry_after(outcome)) == (False, NEVER, None)


def test_a_throttle_that_outlasts_urllib3s_own_retries(server: Server, session: Any) -> None:
    urllib3, requests = pytest.importorskip("urllib3"), pytest.importorskip("requests")
    url = server.script(429).url
    retries = urllib3.Retry(1, status_forcelist=[429])
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retries))
    with urllib3.PoolManager(retries=retries) as pool:
        for send in (pool.request, session.request):
            with pytest.raises((urllib3.exceptions.MaxRetryError, requests.exceptions.RetryError)) as caught:
                send("GET", url)
            assert is_throttled(caught.value)
            assert is_transient(caught.value)


@pytest.mark.parametrize(
    ("code", "status", "throttled", "retried"),
    [
        ("ThrottlingException", 400, True, ALWAYS),
        ("SlowDown", 503, True, ALWAYS),
        ("ServiceUnavailable", 503, True, IF_SAFE),
        ("InternalError", 500, False, IF_SAFE),
        ("AccessDenied", 403, False, NEVER),
    ],
)
def test_botocore_replies(code: str, status: int, throttled: bool, retried: tuple[bool, bool]) -> None:
    parsed = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status, "HTTPHeaders": {}}}
    error = pytest.importorskip("botocore.exceptions").ClientError(parsed, "PutItem")
    assert (is_throttled(error), verdict(error)) == (throttled, retried)
    assert is_transient(error) is (retried == ALWAYS)


def test_botocore_errors_with_parts_missing() -> None:
    errors = pytest.importorskip("botocore.exceptions")
    assert is_throttled(errors.ClientError({"Error": {"Code": "Throttling"}}, "PutItem"))
    metadata = {"HTTPStatusCode": 503, "HTTPHeaders": {"x-amz-retry-after": "2500"}}
    assert retry_after(errors.ClientError({"ResponseMetadata": metadata}, "")) == 2.5
    assert verdict(errors.ClientError({}, "PutItem")) == NEVER
    assert verdict(errors.EndpointConnectionError(endpoint_url="")) == ALWAYS
    assert verdict(errors.ConnectTimeoutError(endpoint_url="")) == ALWAYS
    assert verdict(errors.ReadTimeoutError(endpoint_url="")) == IF_SAFE
    assert verdict(errors.ConnectionClosedError(endpoint_url="")) == IF_SAFE
    assert verdict(errors.SSLError(endpoint_url="", error="")) == NEVER


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (400, b'{"message": "You have reached your specified API usage limits."}', Kind.EXHAUSTED),
        (402, b'{"error": {"message": "Insufficient Balance"}}', Kind.EXHAUSTED),
        (402, b'{"error": "You have exceeded your monthly included credits"}', Kind.EXHAUSTED),
        (402, b'{"error": {"code": "card_declined", "decline_code": "insufficient_funds"}}', Kind.SUCCEEDED),
        (429, b'{"error": {"message": "Rate limit exceeded: free-models-per-day"}}', Kind.EXHAUSTED),
        (429, b'{"error": {"message": "Rate limit exceeded: free-models-per-min"}}', Kind.REFUSED),
        (403, b'{"errors": [{"domain": "youtube.quota", "reason": "quotaExceeded"}]}', Kind.EXHAUSTED),
        (403, b'[{"message": "TotalRequests Limit exceeded."}]', Kind.EXHAUSTED),
        (429, b'{"errorType": "RATE_LIMIT", "policyName": "DAILY"}', Kind.EXHAUSTED),
        (429, b'{"errorType": "RATE_LIMIT", "policyName": "TEN_SECONDLY_ROLLING"}', Kind.REFUSED),
        (429, b'{"title": "UsageCapExceeded"}', Kind.EXHAUSTED),
        (429, b'{"code": "insufficient_quota", "message": "Allocated quota exceeded"}', Kind.REFUSED),
        (429, b'{"code": "insufficient_quota", "message": "Free allocated quota exceeded."}', Kind.EXHAUSTED),
        (200, b'{"errors": [{"type": "RATE_LIMIT"}]}', Kind.REFUSED),
        (200, b'{"error": {"code": 429}}', Kind.REFUSED),
        (200, b'{"error": {"code": 500}}', Kind.SERVER_ERROR),
        (200, b'{"error": {"code": 404}}', Kind.SUCCEEDED),
        (200, b'{"error": {"code": [429]}}', Kind.SUCCEEDED),
        (200, b'{"job": 1, "error": {"code": 500}}', Kind.SUCCEEDED),
    ],
)
def test_what_services_say_in_a_body(status: int, body: bytes, kind: Kind) -> None:
    assert read_outcome(Response(status, {}, "POST", body), None, None).kind is kind


def test_an_error_that_a_get_fetches_is_data() -> None:
    assert not is_throttled(Response(200, {}, "GET", b'{"error": {"code": 429}}'))


@pytest.mark.parametrize(("host", "throttled"), [("dashscope.aliyuncs.com", True), ("api.example", False)])
def test_alibabas_insufficient_quota_is_a_limit_that_passes(host: str, throttled: bool) -> None:
    response = Response(429, {}, "POST", b'{"error": {"code": "insufficient_quota"}}', host)
    assert is_throttled(response) is is_transient(response) is throttled


def grpc_error(address: str) -> Exception:
    grpc = pytest.importorskip("grpc")
    with (
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError) as caught,
    ):
        channel.unary_unary("/service/method")(b"", timeout=30)
    return caught.value


@pytest.mark.parametrize(
    ("code", "retried"), [("RESOURCE_EXHAUSTED", ALWAYS), ("UNAVAILABLE", IF_SAFE), ("NOT_FOUND", NEVER)]
)
def test_grpc_codes(code: str, retried: tuple[bool, bool]) -> None:
    grpc = pytest.importorskip("grpc")
    method = grpc.unary_unary_rpc_method_handler(lambda _, call: call.abort(grpc.StatusCode[code], "No"))
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("service", {"method": method})])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        error = grpc_error(f"127.0.0.1:{port}")
        server.stop(None).wait()
    assert verdict(error) == retried


def test_a_grpc_server_that_is_not_there(refusing_url: str) -> None:
    error = grpc_error(refusing_url.removeprefix("http://").rstrip("/"))
    assert (is_throttled(error), verdict(error)) == (False, ALWAYS)


def test_elasticsearch_errors(server: Server, refusing_url: str) -> None:
    elasticsearch = pytest.importorskip("elasticsearch")

    def error_at(url: str) -> Exception:
        with (
            elasticsearch.Elasticsearch(url, api_key="test", max_retries=0) as client,
            pytest.raises((elasticsearch.ApiError, elasticsearch.TransportError)) as caught,
        ):
            client.info()
        return caught.value

    assert verdict(error_at(refusing_url)) == ALWAYS
    dropped = error_at(server.script(DROP).url)
    assert verdict(dropped) == IF_SAFE
    refusal = error_at(server.script(Answer(429, {"Retry-After": "7"})).url)
    assert (is_throttled(refusal), retry_after(refusal)) == (True, 7)


def test_no_client_is_imported() -> None:
    clients = "urllib.request urllib3 requests httpx httpx2 aiohttp openai anthropic botocore email.utils"
    code = "import sys, taskqueue.http; sys.exit(sorted(set(sys.argv) & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", code, *clients.split()], check=True)


def test_reading_a_refused_connection_gives_no_warning(refusing_url: str, recwarn: Any) -> None:
    urllib3 = pytest.importorskip("urllib3")
    with urllib3.PoolManager(retries=False) as pool, pytest.raises(urllib3.exceptions.HTTPError) as caught:
        pool.request("GET", refusing_url)
    assert verdict(caught.value) == ALWAYS
    assert [str(it.message) for it in recwarn if it.category is not ResourceWarning] == []
