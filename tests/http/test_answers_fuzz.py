"""Whatever a model's 200 holds, the caller gets those bytes, also in a replay, and the totals stay sane.

The one exception is a stream that has lost the end of its answer, which raises.
"""

import json
import math
import random
import re

import pytest

from tests.support.machines import IS_SOAK
from tests.support.models import WAYS, Models, request_for

from .jobs import httpx, run_attached

NONSENSE = [None, True, -1, 10**400, 1e308, "", "7", [], {}, [[]], [None], {"usage": []}, "error"]
WORDS = [b"\n\n", b"data:", b"[DONE]", b'"error"', b"\xff", b"{", b"[" * 2000, b"NaN", b"message_stop"]


def mangled(draw, body):
    if draw.random() < 0.5:
        start = draw.randrange(len(body))
        return body[:start] + draw.choice([b"", *WORDS]) + body[start + draw.choice([0, 1, 30, 10**6]) :]
    values = list(re.finditer(rb'(?<=: )(?:\d+|"[^"]*"|\{[^{}]*\}|\[[^][]*\])', body))
    value = draw.choice(values)
    return body[: value.start()] + json.dumps(draw.choice(NONSENSE)).encode() + body[value.end() :]


@pytest.mark.parametrize("seed", range(60 if IS_SOAK else 4))
def test_a_mangled_answer(tmp_path, seed):
    draw = random.Random(seed)
    requests = [request_for(draw.choice(list(WAYS)), f"prompt {number}") for number in range(200)]
    replies = {}
    for path, body in requests:
        _, answer, headers = Models().answer(path, body)
        replies[body] = mangled(draw, answer), {name: str(value) for name, value in headers.items()}

    def answer(_, request):
        body, headers = replies[request.content]
        return httpx.Response(200, headers=headers, stream=httpx.ByteStream(body))

    async def job(queue, client):
        async def ask(request):
            return (await client.post(request[0], content=request[1])).content

        async for (_, body), task in queue.stream_async(
            ask, requests, journal=tmp_path / "db", replay=True, version=1
        ):
            answer, headers = replies[body]
            if "in the middle of its answer" in str(task.exception()):
                assert headers["Content-Type"] != "application/json"
                assert not answer.endswith(b"\n\ndata: [DONE]\n\n")
            else:
                assert task.result() == answer
        return queue.stats().spent

    for _ in range(2):
        spent, _ = run_attached(job, answer, retry=0)
        assert all(0 <= amount < math.inf for amount in spent.values())
