"""The package as a user gets it: installed outside the checkout, and under a type checker."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.pages import code_of, with_live_api
from tests.support.programs import require
from tests.support.scripts import ROOT
from tests.test_docs import Labeller

pytest.importorskip("mypy")
pytest.importorskip("setuptools")
# Built with what is already here, so that the tests need no network.
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, **how):
    done = subprocess.run(command, capture_output=True, text=True, **how)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module", params=["wheel", "git URL"])
def site(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("install")
    clone, site, pip = home / "clone", home / "site", [sys.executable, "-m", "pip"]
    untracked = shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info")
    shutil.copytree(ROOT, clone, ignore=untracked)
    if request.param == "wheel":
        run(*pip, "wheel", *OFFLINE, "--wheel-dir", home, clone)
        (source,) = home.glob("taskqueue-*-py3-none-any.whl")
    else:
        git = [require("git"), "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            run(*git, *step)
        source = f"git+{clone.as_uri()}"
    run(*pip, "install", *OFFLINE, "--target", site, source)
    return site


def test_it_runs_the_readme(site):
    pytest.importorskip("openai")
    pytest.importorskip("pandas")
    # -S leaves out the editable install; the dependencies are still on the path.
    path = os.pathsep.join([str(site), str(Path(find_spec("typing_extensions").origin).parent)])
    llm = Labeller()
    program = code_of(ROOT / "README.md") + "\nimport taskqueue; print(taskqueue.__file__)"
    with with_live_api(program, llm) as code:
        said = run(sys.executable, "-S", "-c", code, cwd=site.parent, env={**os.environ, "PYTHONPATH": path})
    assert said.split()[-1] == str(site / "taskqueue" / "__init__.py")
    assert llm.counts["served"] > 0


def test_it_holds_every_file_of_the_package_and_nothing_else(site):
    def files(folder):
        return {p.relative_to(folder) for p in folder.rglob("*") if p.is_file() and p.suffix != ".pyc"}

    assert files(site / "taskqueue") == files(ROOT / "taskqueue")
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"taskqueue"}


TYPED = """
import asyncio
from typing_extensions import assert_type
from taskqueue import Task, TaskQueue, http_queue, service_queue

def plain(number: int) -> str: return ""
async def awaited(number: int) -> bytes: return b""

def many(numbers: list[int]) -> list[str]: return []
async def some_fail(numbers: list[int]) -> list[bytes | Exception]: return []
def insert(numbers: list[int]) -> None: ...

async def main(queue: TaskQueue) -> None:
    assert_type(queue.add(plain, 1), Task[str])
    assert_type(await queue.options(priority=1).put(awaited, 1), bytes)
    assert_type(queue.add_async(awaited, number=1), "asyncio.Future[bytes]")
    assert_type(await (await queue.put_async(awaited, 1)), bytes)
    assert_type(next(queue.stream(awaited, [1])), tuple[int, Task[bytes]])
    assert_type(await anext(queue.stream_async(awaited, [1])), tuple[int, Task[bytes]])
    assert_type(next(queue.stream(many, [1], batch=9, ordered=True)), tuple[int, Task[str]])
    assert_type(next(queue.stream(insert, [1], batch=9, split_on=KeyError)), tuple[int, Task[None]])
    assert_type(await anext(queue.stream_async(some_fail, [1], batch=9)), tuple[int, Task[bytes]])
    queue.stream(plain, [1], batch=9)  # type: ignore
    queue.stream(plain, [1], jounral="job.db")  # type: ignore
    queue.stream(plain, [1], journal="job.db", id=lambda number: number.bit_length())
    assert_type(next(queue.map(plain, [1])), str)
    assert_type(queue.wrap(plain)(1), str)
    queue.add(plain, "one")  # type: ignore
    queue.add_async(awaited)  # type: ignore
    queue.fire(plain, 1, 2)  # type: ignore
    queue.options(prio=1)  # type: ignore
    http_queue(rate="5/s", rerun=True).attach("api.example")
    http_queue(rtae="5/s")  # type: ignore
    service_queue(throttled=(KeyError, OSError), timeout=5)
    service_queue(timeuot=5)  # type: ignore
"""


def test_a_type_checker_sees_results_and_catches_wrong_calls(tmp_path):
    # Under --strict, an `ignore` that hides no error is itself one.
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "--cache-dir", tmp_path]
    assert "Success" in run(*command, "-c", TYPED, cwd=tmp_path, env={**os.environ, "MYPYPATH": str(ROOT)})
