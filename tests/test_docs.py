import dataclasses
import inspect
import json
import re
from contextlib import ExitStack

import pytest

import taskqueue
from taskqueue._streams.options import StreamOptions
from tests.support.llm import MockLlm
from tests.support.pages import code_of, with_live_api
from tests.support.redis_server import RedisServer
from tests.support.scripts import ROOT, run_python

README, SKILL = ROOT / "README.md", ROOT / "taskqueue" / "skills" / "configure-taskqueue"
MANUAL = sorted(ROOT.glob("docs/*.md"))
INTERNALS = sorted(ROOT.glob("docs/internals/*.md"))
PAGES = [ROOT / "CHANGELOG.md", *MANUAL, *INTERNALS, SKILL / "SKILL.md"]


class Labeller(MockLlm):
    """Echoes the prompt as the `mood` of the README's `Label`."""

    def __init__(self):
        pytest.importorskip("genai_prices")  # The README's budget is in dollars.
        super().__init__()

    def answer(self, path, body):
        call = json.loads(body)
        message = call["messages"][-1]
        message["content"] = json.dumps({"mood": message["content"]})
        return super().answer(path, json.dumps(call))


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Pages write journals.
    monkeypatch.setenv("HOME", str(tmp_path))  # And the file of local limits.

    def run(page, llm=None, edit=str):
        code = edit(code_of(page))
        own_modules = re.findall(r"^```python\n# (\w+)\.py\n(.*?)^```$", page.read_text(), re.S | re.M)
        for modules in re.findall(r"^(?:import|from) (\w+(?:, \w+)*)", code, re.MULTILINE):
            for module in set(modules.split(", ")) - {name for name, _ in own_modules}:
                pytest.importorskip(module)
        with ExitStack() as servers:
            if "redis://" in code:
                code = code.replace("redis://localhost:6379", servers.enter_context(RedisServer()).url)
            if page.name != "guide.md":  # It shows a task that fails. Elsewhere, that must fail the test.
                code = code.replace("task.exception() or task.result()", "task.result()")
            for name, source in own_modules:
                (tmp_path / f"{name}.py").write_text(servers.enter_context(with_live_api(source)))
            (script := tmp_path / "page.py").write_text(servers.enter_context(with_live_api(code, llm)))
            done = run_python(script)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs_from_top_to_bottom(page, run_page):
    run_page(page)


def test_the_readme_runs_and_pays_for_each_answer_once(run_page):
    for package in ("openai", "pandas"):
        pytest.importorskip(package)
    llm = Labeller()
    with with_live_api(code_of(README), llm) as code:  # A client with another address would be a change.
        first, second = (sorted(run_python("-c", code).stdout.splitlines()) for _ in range(2))
    assert first == second and sum("positive or negative?" in line for line in first) == 3
    assert llm.counts["calls"] == 3


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [("Is this", "Was this", "PROMPT"), ("gpt-4.1-mini", "gpt-4.1", "MODEL"), ("mood:", "tone:", "Label")],
)
def test_the_readme_stops_at_a_change_and_names_it(run_page, old, new, named):
    llm = Labeller()
    run_page(README, llm)
    with pytest.raises(AssertionError, match=f"ValueError: the journal .* changed: .*{named}"):
        run_page(README, llm, lambda code: code.replace(old, new))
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
    links = [f"({page.relative_to(ROOT).as_posix()})" for page in MANUAL + INTERNALS]
    assert [link for link in links if link not in README.read_text()] == []


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in [README, *MANUAL]) <= 14_000


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text()
    members = [name for kind in (taskqueue.HttpQueue, taskqueue.Task) for name in dir(kind) if name[0] != "_"]
    calls = taskqueue.TaskQueue, taskqueue.TaskQueue.stream, taskqueue.http_queue, taskqueue.service_queue
    arguments = {name for call in calls for name in inspect.signature(call).parameters}
    arguments = (arguments | StreamOptions.__annotations__.keys()) - {"self", "items"}
    names = *taskqueue.__all__, *members, *arguments
    assert [name for name in names if not re.search(rf"[`.]{name}\b", reference)] == []
    stats = reference.partition("## Stats")[2].partition("\n## ")[0]
    fields = [field.name for field in dataclasses.fields(taskqueue.Stats)]
    assert [name for name in fields if f"`{name}`" not in stats] == []


@pytest.mark.parametrize("name", ["TaskQueue", "http_queue", "service_queue"])
def test_help_shows_a_signature_that_can_be_read(name):
    signature = str(inspect.signature(getattr(taskqueue, name)))
    assert "taskqueue._" not in signature and "collections.abc" not in signature
    assert len(signature) < 700


def test_the_skill_has_its_front_matter():
    assert re.match(
        r"---\nname: configure-taskqueue\ndescription: .{50,1024}\n---\n", (SKILL / "SKILL.md").read_text()
    )
