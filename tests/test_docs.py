import dataclasses
import re
from contextlib import ExitStack

import pytest

import taskqueue
from tests.support.pages import code_of, with_live_api
from tests.support.redis_server import RedisServer
from tests.support.scripts import ROOT, run_python

SKILL = ROOT / "taskqueue" / "skills" / "configure-taskqueue"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(SKILL.rglob("*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs_from_top_to_bottom(page, tmp_path):
    code = code_of(page)
    for module in re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE):
        pytest.importorskip(module)
    with ExitStack() as servers:
        if "redis://" in code:
            code = code.replace("redis://localhost:6379", servers.enter_context(RedisServer()).url)
        (script := tmp_path / "page.py").write_text(servers.enter_context(with_live_api(code)))
        done = run_python(script)
    assert done.returncode == 0 and "Traceback" not in done.stderr and "failed:" not in done.stdout, (
        done.stderr
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text()):
        found = (page.parent / target).resolve()
        assert found.exists(), target
        assert SKILL not in page.parents or SKILL in found.parents, "the skill must be whole in the wheel"


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text()
    members = [name for kind in (taskqueue.TaskQueue, taskqueue.Task) for name in dir(kind) if name[0] != "_"]
    assert [
        name for name in (*taskqueue.__all__, *members) if not re.search(rf"[`.]{name}\b", reference)
    ] == []
    stats = (SKILL / "references" / "stats.md").read_text()
    assert [
        field.name for field in dataclasses.fields(taskqueue.Stats) if f"`{field.name}`" not in stats
    ] == []


def test_the_skill_has_its_front_matter():
    assert re.match(
        r"---\nname: configure-taskqueue\ndescription: .{50,1024}\n---\n", (SKILL / "SKILL.md").read_text()
    )
