"""What counts as a change in programs of many shapes."""

import json

import pytest

from taskqueue._streams.journal.changes import Maker
from tests.streams.programs import PROGRAMS, RUN, recipe_of
from tests.support.scripts import run_python

EDITS = [
    pytest.param(program, edit, id=f"{name}: {edit[0]}", marks=[pytest.mark.slow] if program.needs else [])
    for name, program in PROGRAMS.items()
    for edit in program.edits
]


@pytest.mark.parametrize(("program", "edit"), EDITS)
def test_an_edit_is_a_change_only_if_it_may_change_results(program, edit):
    for package in program.needs:
        pytest.importorskip(package)
    old, new, *named = edit
    assert old in program.text
    before = recipe_of(program.text)
    after = recipe_of(program.text.replace(old, new))
    changes = Maker(1, before.parts).changes(after)
    assert (named[0] in ", ".join(changes)) if named else (changes == [])


def test_another_process_makes_the_same_recipes():
    names = [name for name, program in PROGRAMS.items() if not program.needs]
    printed = run_python("-m", "tests.streams.programs", *names).stdout
    assert json.loads(printed) == {name: recipe_of(PROGRAMS[name].text).parts for name in names}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_unchanged_program_resumes_after_a_kill_and_in_any_process(tmp_path, monkeypatch, name):
    def printed_by(last_line):
        (tmp_path / "job.py").write_text(PROGRAMS[name].text + RUN + last_line)
        done = run_python("job.py")
        assert done.returncode in (0, -9), done.stderr
        return done.stdout.split()

    for package in PROGRAMS[name].needs:
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    assert printed_by("run('abc', dies_at='b')") == []
    assert printed_by("print(run('abc'), run('abcd'), run('abcd'))") == ["1", "1", "0"]
    assert printed_by("print(run('abcd'))") == ["0"]
