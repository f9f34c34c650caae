import dataclasses
import inspect
import re
from contextlib import ExitStack

import pytest

import taskqueue
from tests.support.llm import MockLlm
from tests.support.pages import code_of, with_live_api
from tests.support.redis_server import RedisServer
from tests.support.scripts import ROOT, run_python

README, SKILL = ROOT / "README.md", ROOT / "taskqueue" / "skills" / "configure-taskqueue"
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "CHANGELOG.md", *MANUAL, SKILL / "SKILL.md"]


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Pages write journals.

    def run(page, llm=None):
        code = code_of(page)
        for module in re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE):
            pytest.importorskip(module)
        with ExitStack() as servers:
            if "redis://" in code:
                code = code.replace("redis://localhost:6379", servers.enter_context(RedisServer()).url)
            if page.name != "guide.md":  # It shows a task that fails. Elsewhere, that must fail the test.
                code = code.replace("task.exception() or task.result()", "task.result()")
            (script := tmp_path / "page.py").write_text(servers.enter_context(with_live_api(code, llm)))
            done = run_python(script)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs_from_top_to_bottom(page, run_page):
    run_page(page)


def test_the_readme_runs_and_pays_for_each_answer_once(run_page):
    llm = MockLlm()
    first, second = (sorted(run_page(README, llm).splitlines()) for _ in range(2))
    assert first == second and sum("positive or negative?" in line for line in first) == 3
    assert llm.counts["calls"] == 3


def anchors_of(page):
    text = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        found = page.parent / target if target else page
        assert found.exists(), target
        assert not anchor or anchor in anchors_of(found), f"{target}#{anchor}"
        assert SKILL not in page.parents or ".." not in target, "the skill must be whole in the wheel"


def test_the_readme_leads_to_every_page():
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in README.read_text()] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text()
    members = [name for kind in (taskqueue.HttpQueue, taskqueue.Task) for name in dir(kind) if name[0] != "_"]
    calls = taskqueue.TaskQueue, taskqueue.TaskQueue.stream, taskqueue.http_queue
    arguments = {name for call in calls for name in inspect.signature(call).parameters} - {"self", "items"}
    names = *taskqueue.__all__, *members, *arguments
    assert [name for name in names if not re.search(rf"[`.]{name}\b", reference)] == []
    stats = (ROOT / "docs" / "stats.md").read_text()
    assert [
        field.name for field in dataclasses.fields(taskqueue.Stats) if f"`{field.name}`" not in stats
    ] == []


def test_the_skill_has_its_front_matter():
    assert re.match(
        r"---\nname: configure-taskqueue\ndescription: .{50,1024}\n---\n", (SKILL / "SKILL.md").read_text()
    )
