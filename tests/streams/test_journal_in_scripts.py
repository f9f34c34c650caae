"""Whole scripts that are run twice, each time in a new process, with or without an edit in between."""

import pytest

from tests.support.scripts import run_python

START = """
from pathlib import Path
from taskqueue import TaskQueue

def go(fn, items="ab", journal="job.db", **how):
    with TaskQueue(2) as queue:
        tasks = [task for _, task in queue.stream(fn, items, journal=journal, ordered=True, **how)]
    print(sum(task.reused for task in tasks), "reused")
    return [task.result() for task in tasks]
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the last line of what a script prints or raises. It runs in another folder than its own."""
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")

    def run(text):
        (tmp_path / "job.py").write_text(START + text)
        ended = run_python("-B", tmp_path / "job.py")
        return (ended.stdout + ended.stderr).splitlines()[-1]

    return run


@pytest.mark.parametrize(
    "paths",
    [
        '[Path(__file__).parent / "prompts" / "rules.txt"]',
        '[HERE / "prompts" / name for name in ("intro.txt", "rules.txt")]',
        '[HERE / "prompts" / name for name in NAMES]',
    ],
)
def test_an_edit_of_a_file_in_a_named_folder_is_a_change(run, tmp_path, paths):
    script = f"""
HERE = Path(__file__).parent
NAMES = ["intro.txt", "rules.txt"]
go(lambda item: [path.read_text() for path in {paths}])
"""
    (tmp_path / "prompts").mkdir()
    for name in ("intro.txt", "rules.txt"):
        (tmp_path / "prompts" / name).write_text("Be brief.")
    assert (run(script), run(script)) == ("0 reused", "2 reused")
    (tmp_path / "prompts" / "rules.txt").write_text("Be kind.")
    assert "this changed: the file" in run(script)


@pytest.mark.parametrize("edited", ["english", "french"])
def test_each_file_of_one_name_is_compared(run, tmp_path, edited):
    script = """
HERE = Path(__file__).parent
go(lambda item: [(HERE / folder / "rules.txt").read_text() for folder in ("english", "french")])
"""
    for folder in ("english", "french"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "rules.txt").write_text("Be brief.")
    assert (run(script), run(script)) == ("0 reused", "2 reused")
    (tmp_path / edited / "rules.txt").write_text("Be kind.")
    assert "this changed: the file 'rules.txt'" in run(script)


@pytest.mark.parametrize(
    ("setup", "reading"),
    [
        ("", '(HERE / "data" / "prompts" / "rules.txt").read_text()'),
        ('STEPS = [{"file": HERE / "data/prompts/rules.txt"}]', 'STEPS[0]["file"].read_text()'),
        ("from data.prompts.loader import load", 'load("rules.txt")'),
        ('PROMPTS = str(HERE / "data" / "prompts")', 'Path(f"{PROMPTS}/rules.txt").read_text()'),
        ("TOP = str(HERE)", 'Path(TOP + "/data/prompts/rules.txt").read_text()'),
        (
            "import os; os.environ.update(HOME=str(HERE), USERPROFILE=str(HERE))",
            'Path("~/data/prompts/rules.txt").expanduser().read_text()',
        ),
        ("environment = Environment(loader=FOLDER)", "environment.from_string(PROMPT).render()"),
        (
            'environment = Environment(loader=ChoiceLoader([DictLoader({"main": PROMPT}), FOLDER]))',
            'environment.get_template("main").render()',
        ),
    ],
    ids=[
        "two folders down",
        "in a list of dicts",
        "beside a helper",
        "in an f-string",
        "joined by a plus",
        "in the home folder",
        "included by text",
        "included by a dict",
    ],
)
def test_so_is_that_of_a_file_which_is_named_in_a_roundabout_way(run, tmp_path, setup, reading):
    pytest.importorskip("jinja2")
    script = f"""
from jinja2 import *
HERE = Path(__file__).parent
FOLDER = FileSystemLoader(HERE / "data" / "prompts")
PROMPT = "{{% include 'rules.txt' %}}"
{setup}
go(lambda item: {reading})
"""
    folder = tmp_path / "data" / "prompts"
    folder.mkdir(parents=True)
    loader = "from pathlib import Path\ndef load(name): return (Path(__file__).parent / name).read_text()"
    (folder / "loader.py").write_text(loader)
    (folder / "rules.txt").write_text("Be brief.")
    assert (run(script), run(script)) == ("0 reused", "2 reused")
    (folder / "rules.txt").write_text("Be kind.")
    assert "this changed: the file" in run(script)


@pytest.mark.parametrize(
    ("library", "data"),
    [
        ("pandas", 'pandas.Series([1, 2], index=["good", "bad"])'),
        ("polars", 'polars.Series(["good", "bad"], dtype=polars.Categorical)'),
        ("jinja2", 'jinja2.Environment(loader=jinja2.DictLoader({"a": "good"})).from_string("{{ a }}")'),
        ("jinja2", 'jinja2.Environment(); DATA.globals["mood"] = "good"'),
    ],
)
def test_an_edit_of_the_labels_in_a_librarys_object_is_a_change(run, library, data):
    pytest.importorskip(library)
    script = f"import {library}\nDATA = {data}\ngo(lambda item: DATA is None)"
    assert (run(script), run(script)) == ("0 reused", "2 reused")
    assert "this changed: DATA" in run(script.replace("good", "fine"))


@pytest.mark.parametrize(
    ("loader", "data", "call"),
    [
        ("FileSystemLoader(OWN)", "[environment.from_string('{% include \"tone.j2\" %}')]", "DATA[0]"),
        (
            "ChoiceLoader([FileSystemLoader(OWN), FileSystemLoader(DEFAULTS)])",
            "environment",
            "DATA.get_template('tone.j2')",
        ),
    ],
    ids=["a template in a list", "a choice of loaders"],
)
def test_an_edit_of_the_file_that_jinja2_loads_is_a_change(run, tmp_path, loader, data, call):
    pytest.importorskip("jinja2")
    script = f"""
from jinja2 import *
OWN, DEFAULTS = Path(__file__).parent / "own", Path(__file__).parent / "defaults"
environment = Environment(loader={loader})
DATA = {data}
go(lambda item: {call}.render())
"""
    for folder in ("own", "defaults"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "tone.j2").write_text("Be brief.")
    assert run(script) == "0 reused"
    (tmp_path / "defaults" / "tone.j2").write_text("Never loaded.")
    assert run(script) == "2 reused"
    (tmp_path / "own" / "tone.j2").write_text("Be kind.")
    assert "this changed: the file 'tone.j2'." in run(script)


def test_an_edit_of_a_filter_or_of_a_chosen_dict_of_templates_is_a_change(run):
    pytest.importorskip("jinja2")
    script = """
from jinja2 import ChoiceLoader, DictLoader, Environment
ENDING = "!"
USED = []
environment = Environment(loader=ChoiceLoader([DictLoader({"a": "Label {{ text | shout }}"})]))
environment.filters["shout"] = lambda text: USED.append(environment) or text.upper() + ENDING
go(lambda item: environment.get_template("a").render(text=item))
"""
    assert (run(script), run(script)) == ("0 reused", "2 reused")
    assert "this changed: the code of <lambda>." in run(script.replace("upper", "lower"))
    assert "this changed: ENDING." in run(script.replace("!", "?"))
    assert "this changed: environment." in run(script.replace("Label", "Sort"))


def test_stages_may_share_a_counter(run):
    script = """
USAGE = {"calls": 0}

def ask(text):
    USAGE["calls"] += 1
    return text.upper()

go(lambda text: ask("translate " + text), go(ask, journal="first.db"))
"""
    assert (run(script), run(script)) == ("0 reused", "2 reused")
    assert "this changed: USAGE['calls']" in run(script.replace('"calls": 0', '"calls": 7'))


def test_what_an_earlier_stage_has_made_for_a_later_one_is_compared(run):
    script = """
SIZES = {}
go(lambda text: SIZES.update({text: 1}), journal=None)
go(lambda text: SIZES[text])
"""
    assert run(script) == "0 reused"
    assert "this changed: SIZES" in run(script.replace("text: 1", "text: 2"))


def test_a_function_may_name_its_own_journal(run):
    script = """
PATH = "job.journal"
go(lambda item: (PATH, 1), journal=PATH, if_changed="redo")
"""
    edited = script.replace(", 1)", ", 2)")
    assert [run(script), run(edited), run(edited)] == ["0 reused", "0 reused", "2 reused"]


def test_what_is_put_on_a_shelf_between_two_runs_is_no_change(run):
    script = """
import shelve
with shelve.open("cache") as CACHE:
    CACHE[f"entry{len(CACHE)}"] = 1
    go(lambda item: CACHE is None)
"""
    assert (run(script), run(script)) == ("0 reused", "2 reused")


def test_a_comment_in_a_module_that_is_reloaded_is_no_change(run, tmp_path):
    (tmp_path / "steps.py").write_text("def shout(text):\n    return text.upper()\n")
    script = """
import importlib, steps
go(steps.shout)
path = Path(steps.__file__)
path.write_text("# A comment.\\n\\n" + path.read_text())
go(importlib.reload(steps).shout)
"""
    assert run(script) == "2 reused"


def test_models_that_share_a_name_come_back_as_their_own_class(run):
    pytest.importorskip("pydantic")
    script = """
from pydantic import create_model
MODELS = {name: create_model("Answer", **{name: (int, ...)}) for name in ("price", "count")}
print([it.model_dump() for it in go(lambda name: MODELS[name](**{name: 3}), list(MODELS))])
"""
    assert run(script) == run(script) == "[{'price': 3}, {'count': 3}]"


@pytest.mark.parametrize("reading", ['setting("MODEL")', "os.environ[NAME]"])
def test_an_environment_variable_may_be_named_apart_from_where_it_is_read(run, monkeypatch, reading):
    script = f"""
import os
NAME = "MODEL"
def setting(name):
    return os.environ[name.replace(" ", "_")]
go(lambda item: {reading})
"""
    monkeypatch.setenv("MODEL", "small")
    assert run(script) == "0 reused"
    monkeypatch.setenv("_", "another command")
    assert run(script) == "2 reused"
    monkeypatch.setenv("MODEL", "large")
    assert "this changed: the environment's MODEL" in run(script)


def test_the_random_id_of_a_langchain_message_is_no_change(run):
    pytest.importorskip("langchain_core")
    script = """
from langchain_core.messages import HumanMessage, SystemMessage
SYSTEM = SystemMessage("Be brief.")
go(lambda message: str([SYSTEM, message]), [HumanMessage("a"), HumanMessage("b")])
"""
    assert (run(script), run(script)) == ("0 reused", "2 reused")
    assert "this changed: SYSTEM.content" in run(script.replace("brief", "kind"))
