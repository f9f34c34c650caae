"""Chains and agents resume call by call, with no change to their code."""

import json
import os
import subprocess
import sys
import threading
from importlib.util import find_spec

import pytest

from tests.support.models import COOKIE, Models
from tests.support.scripts import ROOT

from .frameworks import FRAMEWORKS, HOW, KEY, ROWS

pytestmark = pytest.mark.slow
PACKAGES = {"langchain": "langchain_openai", "bedrock": "boto3"}


@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_only_what_is_new_or_was_in_flight_is_paid_for(tmp_path, name, how):
    if find_spec(PACKAGES.get(name, name)) is None:
        pytest.skip(f"needs {name}")
    in_second_step = threading.Semaphore(0)
    is_killed = threading.Event()

    def hold_second_step(prompt):
        if prompt.startswith("Then") and not is_killed.is_set():
            in_second_step.release()
            is_killed.wait(60)
            return 500, b"", {}

    def start():
        command = [sys.executable, "-m", "tests.streams.frameworks", name, how, api.url]
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "docs" / "examples")]),
        }
        return subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE)

    with Models().serving() as api:
        api.before = hold_second_step
        with start() as job:
            have_come = all(in_second_step.acquire(timeout=60) for _ in ROWS)
            job.kill()
        is_killed.set()
        assert have_come
        with start() as job:
            resumed, mended, changed = map(json.loads, job.stdout)

    calls_a_step = 2 if name == "pydantic_ai" else 1  # The agent calls its tool first.
    steps = ["Next" if "Next" in it else "Then" if "Then" in it else "first" for it in api.prompts]
    assert steps == [step for step in ("first", "Then", "Next") for _ in range(len(ROWS) * calls_a_step)]
    assert mended == [it.upper() for it in resumed]
    assert all("NEXT" in it and row.upper() in it for row, it in zip(ROWS, changed, strict=True))
    content = (tmp_path / "job.db").read_bytes()
    assert KEY.encode() not in content and COOKIE.encode() not in content
