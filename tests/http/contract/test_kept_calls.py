"""A journal gives every library a kept reply that it can read as it read the first."""

import pytest

from taskqueue import http_queue
from tests.http.server import Answer
from tests.support.models import COOKIE, EVENTS, Models, request_for

from .libraries import AWS, libraries


@libraries(but=AWS)  # They have their own test, with the real Bedrock client.
@pytest.mark.parametrize("way", ["chat", "chat, streamed"])
@pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "in pieces"])
@pytest.mark.parametrize("is_zipped", [False, True], ids=["plain", "zipped"])
@pytest.mark.parametrize("carried", ["by task", "by client"])
def test_a_kept_reply_is_read_as_the_first_was(
    client, library, tmp_path, way, is_streamed, is_zipped, carried
):
    def ask(prompt):
        path, body = request_for(way, prompt)
        response = client.wait(client.send("POST", api.url + path, stream=is_streamed, body=body))
        headers = getattr(response, "headers", response)
        return client.read(response), headers.get("x-request-id")

    def run():
        with http_queue(1, rate=None) as queue:
            if carried == "by client":
                queue.attach(
                    client.client if library.startswith(("httpx", "requests", "aiohttp")) else api.url
                )
            stream = queue.stream(ask, ["one", "two"], journal=tmp_path / "job.db", replay=True, ordered=True)
            return [task.result() for _, task in stream]

    with Models(is_zipped and library != "urllib").serving() as api:  # It leaves unzipping to its caller.
        first = run()
        assert (run(), len(api.prompts)) == (first, 2)
    assert b"one #" in first[0][0] and first[0][1] == "7"
    assert COOKIE.encode() not in (tmp_path / "job.db").read_bytes()


@libraries(but=AWS)
@pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "in pieces"])
def test_a_stream_that_is_ended_in_the_middle_of_its_answer_has_broken(client, server, is_streamed):
    path, body = request_for("chat, streamed", "one")
    whole = Models().answer(path, body)[1]
    first_event = whole[: whole.index(b"\n\n") + 2]
    headers = EVENTS | {"Transfer-Encoding": "chunked"}
    endpoint = server.script(Answer(200, headers, first_event), Answer(200, headers, whole))

    def ask():
        response = client.wait(client.send("POST", endpoint.url + path, stream=is_streamed, body=body))
        return client.read(response)

    with http_queue(rerun=True) as queue:
        assert queue.add(ask).result() == whole
    assert endpoint.hits == 2
