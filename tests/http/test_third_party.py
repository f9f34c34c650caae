"""Code that knows nothing of the queue runs on an attached client unchanged."""

import json

import pytest

from taskqueue import http_queue
from tests.support.llm import MockLlm

from .server import Answer


def test_langchains_chat_model_in_a_batch():
    langchain, httpx2 = pytest.importorskip("langchain_openai"), pytest.importorskip("httpx2")
    prompts = [f"prompt {n}" for n in range(30)]
    with (
        MockLlm({"small": (10, 100_000)}, period=0.25).serving() as api,
        httpx2.Client(trust_env=False) as client,
        http_queue() as queue,
    ):
        model = langchain.ChatOpenAI(
            model="small", base_url=api.url, api_key="test", http_client=queue.attach(client)
        )
        assert [reply.content for reply in model.batch(prompts)] == prompts
    assert (queue.stats().requests.succeeded, queue.stats().requests.started) == (30, api.counts["calls"])


def test_python_gitlab_pages_through_refusals(server, session, queue):
    gitlab, steps = pytest.importorskip("gitlab"), []
    url = f"{server.url}/{len(server.endpoints)}"
    for page in range(5):
        link = {"Link": f'<{url}/api/v4/projects?page={page + 1}>; rel="next"'} if page < 4 else {}
        steps += [502, Answer(200, link, json.dumps([{"id": page}]).encode())]
    endpoint = server.script(*steps)
    projects = gitlab.Gitlab(url, session=queue.attach(session)).projects
    assert [project.id for project in queue.add(projects.list, get_all=True).result()] == [0, 1, 2, 3, 4]
    assert endpoint.hits == 10
