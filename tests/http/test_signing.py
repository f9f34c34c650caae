"""Credentials are made after the wait, and afresh for each attempt."""

import itertools
import re

import pytest

from .attached import DRIVERS, until
from .clients import PATIENCE
from .server import Answer, serving


class Notary:
    """Signs for the client and checks for the server. Its time moves only when a test moves it."""

    def __init__(self):
        self.now = 0
        self.rejected = []
        self._nonces = itertools.count()
        self._used = set()

    def sign(self, request):
        request.headers["Authorization"] = f"{next(self._nonces)} {self.now}"
        return request

    def checking(self, status):
        def check(headers):
            (signature,) = headers.get_all("Authorization")
            nonce, signed_at = map(int, signature.split())
            if nonce in self._used or self.now - signed_at > 5:
                self.rejected.append(signature)
                return 401
            self._used.add(nonce)
            return status

        return check


@pytest.fixture
def notary():
    return Notary()


@pytest.fixture(params=DRIVERS)
def library(request):
    return request.param


@pytest.fixture(params=["by host", "by client"])
def client(request, library, queue):
    driver = DRIVERS[library]()
    queue.attach("127.0.0.1" if request.param == "by host" else driver.client)
    yield driver
    driver.close()


def sign_with(sign, client, library):
    async def middleware(request, handler):
        return await handler(sign(request))

    if library == "aiohttp":
        client.client._middlewares = (middleware,)
    else:
        client.client.auth = sign


def after_a_wait(queue, notary, aside, *call):
    queue.pause()
    result = aside(*call)
    until(lambda: queue.size == 1)
    notary.now += 60
    queue.resume()
    return result.result(PATIENCE)


def test_every_attempt_is_accepted(client, library, queue, server, notary, aside):
    sign_with(notary.sign, client, library)
    endpoint = server.script(*map(notary.checking, (429, 429, 200)))
    status, _ = after_a_wait(queue, notary, aside, lambda: client.fetch("POST", endpoint.url, body=b"same"))
    assert (status, notary.rejected, endpoint.bodies) == (200, [], [b"same"] * 3)


def test_signing_again_changes_nothing_in_the_address(client, library, server, notary):
    sign_with(notary.sign, client, library)
    endpoint = server.script(429, 200)
    client.fetch("GET", f"{endpoint.url}/page?size=1#top")
    assert [target.partition("/page")[2] for target in endpoint.targets] == ["?size=1"] * 2


def test_a_signature_in_the_query_is_replaced_and_not_added_to(client, library, server):
    nonces = itertools.count()

    def sign(request):
        url = str(request.url)
        request.url = type(request.url)(f"{url}{'&' if '?' in url else '?'}nonce={next(nonces)}")
        return request

    sign_with(sign, client, library)
    endpoint = server.script(429, 200)
    client.fetch("GET", endpoint.url)
    assert [target.partition("?")[2] for target in endpoint.targets] == ["nonce=0", "nonce=1"]


def test_a_hop_never_gets_credentials_that_the_client_removed(client, library, server, notary):
    if library == "aiohttp":  # It runs a middleware for every hop, queue or no queue.
        client.client.headers["Authorization"] = "secret"
    else:
        client.client.auth = notary.sign
    with serving() as other:
        target = other.script(429, 200)
        first = server.redirect(307, target.url)
        assert client.fetch("GET", first.url)[0] == 200
    assert first.headers[0]["Authorization"]
    assert [headers["Authorization"] for headers in target.headers] == [None, None]


def test_a_header_that_the_caller_set_is_sent_as_it_is(client, library, server, notary):
    client.client.headers["X-Api-Key"] = "mine"
    sign_with(notary.sign, client, library)
    endpoint = server.script(429, 200)
    client.fetch("GET", endpoint.url)
    assert [headers.get_all("X-Api-Key") for headers in endpoint.headers] == [["mine"]] * 2


@pytest.mark.parametrize("library", ["httpx", "requests"])
@pytest.mark.parametrize("value", ["mine", None])
def test_a_signature_that_the_caller_replaced_or_removed_stays_so(client, library, server, notary, value):
    def change(request):
        del request.headers["Authorization"]
        request.headers.update({"Authorization": value} if value else {})
        return request

    session = client.client
    session.auth = notary.sign
    endpoint = server.script(429, 200)
    if library == "httpx":
        session.event_hooks = {"request": [change]}
        session.get(endpoint.url)
    else:
        session.send(
            change(session.prepare_request(pytest.importorskip("requests").Request("GET", endpoint.url)))
        )
    assert [headers["Authorization"] for headers in endpoint.headers] == [value] * 2


@pytest.mark.parametrize("library", ["requests"])
def test_an_adapter_may_add_headers_of_its_own(client, server, notary):
    class Adapter(pytest.importorskip("requests").adapters.HTTPAdapter):
        def add_headers(self, request, **options):
            request.headers["X-Adapter"] = "mine"

    client.client.mount("http://", Adapter())
    client.client.auth = notary.sign
    endpoint = server.script(*map(notary.checking, (429, 200)))
    assert client.fetch("GET", endpoint.url)[0] == 200
    assert [headers["X-Adapter"] for headers in endpoint.headers] == ["mine"] * 2


@pytest.mark.parametrize("library", ["httpx"])
def test_an_auth_may_fetch_a_token_while_its_request_has_the_only_slot(client, queue, server):
    httpx = pytest.importorskip("httpx")
    tokens = server.script(200)

    class Auth(httpx.Auth):
        def auth_flow(self, request):
            yield httpx.Request("GET", tokens.url)
            request.headers["Authorization"] = str(tokens.hits)
            yield request

    queue.concurrency = 1
    endpoint = server.script(429, 200)
    client.client.get(endpoint.url, auth=Auth())
    assert [headers["Authorization"] for headers in endpoint.headers] == ["1", "2"]


CHALLENGE = Answer(401, {"WWW-Authenticate": 'Digest realm="test", nonce="1", qop="auth"'})
HTTPX = ["httpx", "httpx-async", "httpx2"]


@pytest.mark.parametrize("library", HTTPX)
def test_the_answer_to_a_challenge_is_made_afresh_for_a_retry(client, library, server):
    client.client.auth = pytest.importorskip(library.partition("-")[0]).DigestAuth("user", "password")
    endpoint = server.script(CHALLENGE, 429, 429, 200)
    assert client.fetch("GET", endpoint.url)[0] == 200
    counts = [int(re.search(r"nc=(\d+)", headers["Authorization"])[1]) for headers in endpoint.headers[1:]]
    assert counts == sorted(set(counts))


def answering_challenges(first_value):
    """An auth that remembers nothing of a challenge."""

    class Auth(pytest.importorskip("httpx").Auth):
        def auth_flow(self, request):
            request.headers["Authorization"] = first_value()
            yield request
            request.headers["Authorization"] = "answer"
            yield request

    return Auth()


@pytest.mark.parametrize("library", ["httpx"])
def test_a_retry_does_not_go_back_to_what_was_challenged(client, server):
    endpoint = server.script(CHALLENGE, 429, 200)
    client.client.get(endpoint.url, auth=answering_challenges(lambda: "guess"))
    assert [headers["Authorization"] for headers in endpoint.headers] == ["guess", "answer", "answer"]


@pytest.mark.parametrize("library", ["httpx"])
def test_the_answer_to_a_challenge_is_sent_though_it_has_waited(client, queue, server):
    guesses = map(str, itertools.count())
    endpoint = server.script(lambda _: queue.cooldown_for(0.05) or CHALLENGE, 200)
    client.client.get(endpoint.url, auth=answering_challenges(lambda: next(guesses)))
    assert endpoint.headers[1]["Authorization"] == "answer"
