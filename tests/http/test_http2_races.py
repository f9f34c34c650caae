"""The errors that httpx lets out when an HTTP/2 connection ends, or threads race for its streams."""

import pytest

from taskqueue import http_queue

httpx = pytest.importorskip("httpx")
httpcore = pytest.importorskip("httpcore")
h2_errors = pytest.importorskip("h2.exceptions")
h2_connection = pytest.importorskip("h2.connection")
h2_settings = pytest.importorskip("h2.settings")

CLOSED = "Invalid input ConnectionInputs.{} in state ConnectionState.CLOSED"


def raising(cause):
    def fail():
        cause.__cause__ = KeyError(193)  # h2 raises most of them from a failed look-up.
        raise httpx.LocalProtocolError(str(cause)) from httpcore.LocalProtocolError(cause)

    return fail


def miss_an_entry_inside_h2():
    h2_settings.Settings()[999]


def use_a_closed_connection():
    connection = h2_connection.H2Connection()
    connection.close_connection()
    connection.ping(b"12345678")


def make_a_mistake_of_ones_own():
    return {}["stream"]


def times_sent(method, fail):
    sent = []

    def answer(request):
        sent.append(request)
        if len(sent) == 1:
            fail()
        return httpx.Response(200)

    with httpx.Client(transport=httpx.MockTransport(answer)) as client, http_queue() as queue:
        queue.add(client.request, method, "https://api.example").exception()
    return len(sent)


@pytest.mark.parametrize(
    "fail",
    [
        raising(h2_errors.StreamClosedError(193)),
        raising(h2_errors.NoSuchStreamError(193)),
        raising(h2_errors.StreamIDTooLowError(193, 195)),
        raising(h2_errors.TooManyStreamsError("Max outbound streams is 128, 128 open")),
        raising(h2_errors.ProtocolError("Invalid input StreamInputs.SEND_HEADERS in state 5")),
        raising(h2_errors.ProtocolError(CLOSED.format("RECV_DATA"))),
        miss_an_entry_inside_h2,
        use_a_closed_connection,
    ],
)
def test_a_request_that_may_have_arrived_is_repeated_only_if_that_is_safe(fail):
    assert (times_sent("GET", fail), times_sent("POST", fail)) == (2, 1)


def test_any_request_is_repeated_if_the_connection_had_ended_before_its_headers():
    assert times_sent("POST", raising(h2_errors.ProtocolError(CLOSED.format("SEND_HEADERS")))) == 2


@pytest.mark.parametrize(
    "fail", [raising(h2_errors.ProtocolError("Invalid value for TE header")), make_a_mistake_of_ones_own]
)
def test_a_mistake_in_the_request_or_the_program_is_not_repeated(fail):
    assert times_sent("GET", fail) == 1
