"""The example of embeddings through the real openai client, killed and given more texts."""

import os
import subprocess
import sys
import threading
from collections import Counter

import pytest
from servers import serve

from taskqueue import Journal
from tests.support.scripts import ROOT

pytest.importorskip("openai")
pytestmark = pytest.mark.slow

import embeddings  # noqa: E402

COUNT = int(os.environ.get("EMBEDDED_TEXTS", 20_000))
JOB = """
import sys, embeddings
texts = open("texts").read().splitlines()
vectors, _ = embeddings.embed_all(texts, sys.argv[1], "vectors.db")
assert all(vector == [len(text)] for text, vector in vectors.items())
print(len(vectors))
"""


def test_the_example_pays_only_for_what_is_new():
    assert embeddings.main(5000) == (5049, 150)


def test_after_a_kill_only_what_was_in_flight_or_is_new_is_paid_for(tmp_path):
    api = embeddings.Embedder()
    is_halfway = threading.Event()
    is_killed = threading.Event()

    def answer(path, body):
        if len(api.billed) > COUNT // 2 and not is_killed.is_set():
            is_halfway.set()
            is_killed.wait(60)
            return 500, b"", {}
        return api(path, body)

    def start(texts):
        (tmp_path / "texts").write_text("\n".join(texts))
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "docs" / "examples")]),
        }
        return subprocess.Popen(
            [sys.executable, "-c", JOB, url], cwd=tmp_path, env=environment, stdout=subprocess.PIPE
        )

    # 2,048 of these have more tokens than one call may have.
    texts = [f"{number}{' a' * 180}" for number in range(COUNT)]
    for number in (3, COUNT // 3, COUNT - 1):
        texts[number] += " a" * 9000
    with serve(answer) as url:
        with start(texts) as job:
            assert is_halfway.wait(100)
            job.kill()
        is_killed.set()
        stored = len(Journal(tmp_path / "vectors.db"))
        before = len(api.billed)
        with start(texts) as job:
            assert int(job.stdout.read()) == COUNT - 3
        assert len(api.billed) - before == COUNT - 3 - stored
        assert max(Counter(api.billed).values()) <= 2

        api.billed.clear()
        new = [f"new {number}" for number in range(1000)]
        with start([*texts[: COUNT // 2], *new, *texts[COUNT // 2 :]]) as job:
            assert int(job.stdout.read()) == COUNT + 997
    assert sorted(api.billed) == sorted(new)
    print(f"{before} paid before the kill, and {stored} stored")
