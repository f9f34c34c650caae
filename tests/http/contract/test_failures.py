"""Once the retries are spent, a caller sees what its client would have given with no queue."""

import pickle

import pytest

from taskqueue import Backoff, GaveUp, Retry, http_queue
from tests.http.attached import DRIVERS, until
from tests.http.clients import PATIENCE
from tests.http.server import CUT, DROP, HANG, Answer

from .libraries import AWS, libraries, seen_by

CHUNKED = {"Transfer-Encoding": "chunked"}
STEPS = {
    "dropped": DROP,
    "cut": CUT,
    "cut in chunks": Answer(200, CHUNKED, cut_after=1),
    "no answer": HANG,
    "stalled": Answer(200, cut_after=1, stalls=True),
    "badly zipped": Answer(200, {"Content-Encoding": "gzip"}),
}
FAILURES = [*STEPS, "refused", "bad certificate", "too many redirects"]
NO_CREDIT = Answer(429, body=b'{"error": {"code": "insufficient_quota"}}')


@pytest.fixture
def failing_url(failure, server, private, refusing_url):
    if failure == "too many redirects":
        return server.redirect(302, f"{server.url}/{len(server.endpoints)}").url
    if failure == "bad certificate":
        return private[0].script(200).url
    return refusing_url + "0" if failure == "refused" else server.script(STEPS[failure]).url


def ending_of(client, url, is_streamed):
    """The type of the error, or else the status."""
    try:
        if not is_streamed:
            return client.fetch("GET", url)[0]
        client.download(url)
    except Exception as error:
        return type(error)


@libraries()
@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])
def test_the_error_is_the_bare_clients(attach, connect, library, failure, failing_url, is_streamed):
    timeout = 0.25 if failure in ("no answer", "stalled") else PATIENCE
    bare = ending_of(connect(timeout=timeout), failing_url, is_streamed)
    client = connect(timeout=timeout)
    for target in ["127.0.0.1", client.client] if library in DRIVERS else ["127.0.0.1"]:
        queue = attach(target, retry=Retry(1, backoff=Backoff.fixed(0)))
        assert ending_of(client, failing_url, is_streamed) == bare
        assert seen_by(queue) > 0
        until(lambda: queue.pending == 0)  # noqa: B023


@libraries()
def test_giving_up_is_also_the_clients_connection_error(attach, connect, server, refusing_url):
    with pytest.raises(Exception) as refused:
        connect().fetch("GET", refusing_url + "0")
    attach(server.url)
    client = connect()
    endpoint = server.script(NO_CREDIT)
    client.fetch("GET", endpoint.url)
    with pytest.raises(GaveUp, match="credit") as raised:
        client.fetch("GET", endpoint.url)
    assert isinstance(raised.value, refused.type)
    assert repr(raised.value) and endpoint.hits == 1
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


@libraries(but=AWS)
def test_a_task_that_has_given_up_says_so(client, server):
    endpoint = server.script(NO_CREDIT)
    with http_queue() as queue:
        queue.attach(server.url)
        client.fetch("GET", endpoint.url)
        assert isinstance(client.add(queue, "GET", endpoint.url).exception(PATIENCE), GaveUp)


# Proxies


@libraries()
def test_a_request_that_has_waited_opens_one_tunnel(attach, connect, other, private, aside):
    server, certificate = private
    queue = attach(server.url)
    other.tunnels.clear()
    queue.pause()
    call = aside(connect(proxy=other.url, authority=certificate).fetch, "GET", server.script(200).url)
    until(lambda: queue.size == 1)
    assert other.tunnels == []
    queue.resume()
    assert (call.result(PATIENCE)[0], len(other.tunnels)) == (200, 1)


@libraries()
def test_a_proxy_that_is_busy_is_asked_again(attach, connect, other, private, library):
    if library == "httplib2":
        pytest.importorskip(
            library, minversion="0.22"
        )  # Before that, it fails in its own handling of the error.
    server, certificate = private
    attach(server.url)
    other.tunnels_to_refuse = 2
    endpoint = server.script(200)
    assert connect(proxy=other.url, authority=certificate).fetch("GET", endpoint.url)[0] == 200
    assert (other.tunnels_to_refuse, endpoint.hits) == (0, 1)


# What else a response of requests tells


@pytest.fixture(params=["by host", "by client"])
def carried(request, attach, server, session):
    return attach(server.url if request.param == "by host" else session)


def test_a_hook_runs_before_the_body_has_come(carried, server, session, rest):
    def hook(response, **_):
        assert response.raw.connection.sock is not None
        rest.set()

    url = server.script(Answer(200, body=b"whole", rest_after=rest)).url
    assert session.get(url, hooks={"response": hook}, timeout=PATIENCE).content == b"whole"


def test_elapsed_leaves_out_the_wait_in_the_queue(carried, server, session):
    carried.cooldown_for(1)
    response = session.get(server.script(200).url)
    assert 0 < response.elapsed.total_seconds() < 1


@pytest.mark.parametrize("status", [200, 404])
def test_the_raw_response_is_as_it_is_bare(carried, server, session, status):
    url = server.script(Answer(status, CHUNKED, b"whole")).url
    raw = session.get(url, stream=True).raw
    assert (raw.version, getattr(raw, "version_string", "HTTP/1.1")) == (11, "HTTP/1.1")
    assert list(raw.read_chunked()) == [b"whole"]
