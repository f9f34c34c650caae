"""The manual's web service, under uvicorn with two workers."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from servers import serve

from tests.shared.helpers import Gauge
from tests.support.pages import code_of
from tests.support.programs import free_port
from tests.support.redis_server import wait_until
from tests.support.scripts import ROOT
from tests.support.tasks import PATIENCE

pytest.importorskip("redis")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")
httpx = pytest.importorskip("httpx")

WORKERS = 2


@contextmanager
def service(folder, changes):
    """Yields a client of it, and a function that sends SIGTERM and returns its log."""
    code, port, log = code_of(ROOT / "docs/web-service.md"), free_port(), folder / "log"
    for old, new in changes.items():
        assert old in code
        code = code.replace(old, new)
    (folder / "service.py").write_text(code)
    command = [sys.executable, "-m", "uvicorn", "service:app", f"--port={port}", f"--workers={WORKERS}"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}

    def terminate():
        uvicorn.terminate()
        uvicorn.wait(PATIENCE)
        return log.read_text()

    with log.open("w") as output:
        uvicorn = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        wait_until(lambda: log.read_text().count("startup complete") == WORKERS)
        # Each request has a connection of its own, so that it may reach either worker.
        headers = {"Connection": "close"}
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=PATIENCE) as client:
            yield client, terminate
    finally:
        with suppress(ProcessLookupError):
            os.killpg(uvicorn.pid, signal.SIGKILL)
        uvicorn.wait()


def test_it_keeps_the_cap_meets_deadlines_and_accounts_for_all_work_on_sigterm(server, tmp_path):
    gauge, seen, test_is_over = Gauge(), Counter(), threading.Event()

    def partner(path, _):
        seen[path] += 1
        if "stuck" in path:
            test_is_over.wait()
        else:
            gauge(0.02)
        return 200, b'{"price": 3}', {"Content-Type": "application/json"}

    with serve(partner) as partner_url:
        changes = {"redis://localhost:6379": server.url, "http://localhost:8000": partner_url}
        try:
            with service(tmp_path, changes | {"timeout=10": "timeout=1"}) as (client, terminate):
                with ThreadPoolExecutor(8) as pool:
                    accepted = list(pool.map(client.post, [f"/refresh/{sku}" for sku in range(40)]))
                    prices = list(pool.map(client.get, [f"/price/{sku}" for sku in range(8)]))
                assert {reply.status_code for reply in accepted} == {202}
                assert [reply.json() for reply in prices] == [{"price": 3}] * 8
                wait_until(lambda: len(seen) == 48)

                for _ in range(7):
                    client.post("/refresh/stuck")
                wait_until(lambda: seen["/stock?sku=stuck"] == 5)
                assert client.get("/price/late").status_code == 503
                assert seen["/stock?sku=stuck"] == 5 and "/prices?sku=late" not in seen
                log = terminate()
        finally:
            test_is_over.set()
    assert gauge.most <= 5
    assert sum(map(int, re.findall(r"(\d+) task\(s\) dropped", log))) == 7 and "Traceback" not in log, log
