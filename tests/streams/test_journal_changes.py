"""Which edits to a program stop a resume, and which must not."""

import importlib.util
import linecache
import sys
import textwrap
import threading

import pytest

from taskqueue import TaskQueue, current

HELPERS = """
STYLE = "terse"
UNUSED = 1

def decorate(text):
    return f"{STYLE}: {text}"
"""
PROGRAM = '''
import argparse
import collections
import dataclasses
import enum
import functools
import pathlib
import re
import threading

import journal_helpers as helpers

PROMPT = "Label this"
MODEL = "small"
API_KEY = "key-1"
token = "token-1"
SETTINGS = {"temperature": 0, "stop": ["END"], "Authorization": "Bearer one", "calls": 0}
WORDS = {"good", "bad"}
PATTERN = re.compile("[a-z]+")
EXAMPLES = pathlib.Path(__file__).parent / "examples.txt"
TITLE = "My job"
args = argparse.Namespace(language="en", workers=4)
errors = []
seen = collections.Counter()
count = 0
lock = threading.Lock()


class Mood(enum.Enum):
    GOOD = "good"


@dataclasses.dataclass
class Label:
    """The label of one review."""

    name: str
    mood: Mood | None = None


def clean(text, limit=100):
    return PATTERN.findall(text)[:limit]


def report():
    print(TITLE)


def label(text):
    global count
    # Ask the model.
    with lock:
        count += 1
        SETTINGS["calls"] += 1
        seen.update([text])
        errors.append(text)
    request = [PROMPT, MODEL, API_KEY, token, SETTINGS, WORDS, EXAMPLES, args.language]
    return Label(helpers.decorate(f"{clean(text)} {len(request)}"))


class Labeller:
    greeting = "Hello"

    def __init__(self, model, verbose):
        self.model = model
        self.verbose = verbose
        self.client_secret = "hush-1"
        self.done = 0

    @property
    def heading(self):
        return f"{self.greeting} from {self.model}"

    def __call__(self, text):
        self.done += 1
        return self.heading + self.client_secret[:0] + text

    def summary(self):
        return "all done"


def logged(fn):
    @functools.wraps(fn)
    def wrapper(text):
        return fn(text.strip())

    return wrapper


def bare(fn):
    return lambda text: fn(text)


def make(suffix):
    def inner(text):
        return text + suffix

    return inner


def ask(model, text, *, tries=1):
    return [model, text, tries]


labeller = Labeller("tiny", verbose=False)
method = labeller.__call__
decorated = logged(label)
wrapped = bare(label)
cached = functools.lru_cache(label)
closure = make("!")
fixed = functools.partial(ask, "first", tries=2)
short, other = (lambda text: PROMPT + text), (lambda text: TITLE + text)
'''

STOPS = [
    ("label", '"Label this"', '"Label that"', "PROMPT"),
    ("label", '"small"', '"large"', "MODEL"),
    ("label", '"temperature": 0', '"temperature": 1', "temperature"),
    ("label", '"temperature": 0', '"temperature": 0, "seed": 7', "seed"),
    ("label", '["END"]', '["STOP"]', "stop"),
    ("label", '"good", "bad"', '"good", "poor"', "WORDS"),
    ("label", "[a-z]+", "[a-y]+", "PATTERN"),
    ("label", "examples.txt", "samples.txt", "EXAMPLES"),
    ("label", 'language="en"', 'language="fr"', "args.language"),
    ("label", "len(request)", "len(request) + 1", "the code of label"),
    ("label", "[:limit]", "[limit:]", "the code of clean"),
    ("label", "limit=100", "limit=50", "clean.limit"),
    ("label", "one review", "one tweet", "the class Label"),
    ("label", "    name: str\n", "    name: str\n    score: int = 0\n", "the class Label"),
    ("label", 'GOOD = "good"', 'GOOD = "fine"', "the class Mood"),
    ("label", '"terse"', '"wordy"', "STYLE"),
    ("label", "{STYLE}: ", "{STYLE} - ", "the code of decorate"),
    ("label", '"calls": 0', '"calls": 7', "calls"),
    ("label", "errors = []", "errors = ['old']", "errors"),
    ("label", "Counter()", "Counter('old')", "seen"),
    ("labeller", '"tiny"', '"huge"', "self.model"),
    ("labeller", '"Hello"', '"Goodbye"', "self.greeting"),
    ("labeller", "} from {", "} by {", "the code of heading"),
    ("method", '"tiny"', '"huge"', "self.model"),
    ("decorated", '"Label this"', '"Label that"', "PROMPT"),
    ("decorated", "text.strip()", "text.lower()", "the code of wrapper"),
    ("wrapped", '"small"', '"large"', "MODEL"),
    ("cached", '"small"', '"large"', "MODEL"),
    ("closure", 'make("!")', 'make("?")', "suffix"),
    ("fixed", '"first"', '"second"', "ask.model"),
    ("fixed", "tries=2", "tries=3", "ask.tries"),
    ("short", '"Label this"', '"Label that"', "PROMPT"),
    ("short", "PROMPT + text)", "text + PROMPT)", "the code of <lambda>"),
]
RESUMES = [
    ("label", "# Ask the model.", "# Ask it nicely.\n\n"),
    ("label", "import argparse\n", "\n\n\nimport argparse\n"),
    ("label", "[PROMPT, MODEL,", "[\n        PROMPT,\n        MODEL,"),
    ("label", '"small"', "'small'"),
    ("label", "def label(text):", "def label(text: str) -> Label:"),
    ("label", "key-1", "key-2"),
    ("label", "token-1", "token-2"),
    ("label", "Bearer one", "Bearer two"),
    ("label", '"good", "bad"', '"bad", "good"'),
    ("label", "workers=4", "workers=8"),
    ("label", "count = 0", "count = 7"),
    ("label", '"My job"', '"Your job"'),
    ("label", "print(TITLE)", "print(TITLE * 2)"),
    ("label", "UNUSED = 1", "UNUSED = 2"),
    ("label", '"Hello"', '"Goodbye"'),
    ("labeller", "verbose=False", "verbose=True"),
    ("labeller", "hush-1", "hush-2"),
    ("labeller", "self.done = 0", "self.done = 5"),
    ("labeller", '"all done"', '"finished"'),
    ("decorated", "# Ask the model.", ""),
    ("short", '"My job"', '"Your job"'),
    ("short", "TITLE + text", "text + TITLE"),
]


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports the program with an edit, from a new folder and under a new name each time."""
    folders = (tmp_path / f"copy_{number}" for number in range(100))

    def load_file(name, path, text):
        path.write_text(text)
        spec = importlib.util.spec_from_file_location(name, path)
        monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[name])
        return sys.modules[name]

    def load(old="", new=""):
        assert old in PROGRAM + HELPERS
        folder = next(folders)
        folder.mkdir()
        load_file("journal_helpers", folder / "helpers.py", HELPERS.replace(old, new))
        return load_file(folder.name, folder / "job.py", PROGRAM.replace(old, new))

    return load


@pytest.fixture
def run(tmp_path):
    """Gives the results, and how many calls they took."""

    def run(fn, items="ab", **how):
        with TaskQueue(2) as queue:
            pairs = queue.stream(fn, items, journal=tmp_path / "job.db", ordered=True, **how)
            results = [task.result() for _, task in pairs]
        return results, queue.stats().started

    return run


@pytest.mark.parametrize(("function", "old", "new", "named"), STOPS)
def test_an_edit_that_may_change_results_stops_the_resume(load, run, tmp_path, function, old, new, named):
    run(getattr(load(), function))
    before = (tmp_path / "job.db").read_bytes()
    with pytest.raises(ValueError, match=r'if_changed="keep".*if_changed="redo"') as stop:
        run(getattr(load(old, new), function))
    assert named in str(stop.value)
    assert new.strip('"') not in str(stop.value)
    assert (tmp_path / "job.db").read_bytes() == before


@pytest.mark.parametrize(("function", "old", "new"), RESUMES)
def test_any_other_edit_resumes(load, run, function, old, new):
    run(getattr(load(), function))
    assert run(getattr(load(old, new), function))[1] == 0


@pytest.mark.parametrize("function", sorted({row[0] for row in STOPS}))
def test_what_a_run_alters_is_no_change_in_the_same_process(load, run, function):
    fn = getattr(load(), function)
    results, _ = run(fn)
    assert run(fn) == (results, 0)


def test_no_secret_or_prompt_is_in_the_file(load, run, tmp_path):
    run(load().label)
    content = (tmp_path / "job.db").read_bytes()
    assert not [text for text in (b"key-1", b"Bearer", b"Label this") if text in content]


def test_redo_keeps_the_old_results_for_changing_back(load, run):
    edit = ('make("!")', 'make("?")')
    assert run(load().closure) == (["a!", "b!"], 2)
    assert run(load(*edit).closure, if_changed="redo") == (["a?", "b?"], 2)
    assert run(load(*edit).closure, if_changed="redo") == (["a?", "b?"], 0)
    assert run(load().closure) == (["a!", "b!"], 0)


def test_keep_adopts_the_results_for_the_new_function_only(load, run):
    edit = ('make("!")', 'make("?")')
    run(load().closure)
    assert run(load(*edit).closure, "abc", if_changed="keep") == (["a!", "b!", "c?"], 1)
    assert run(load(*edit).closure, "abc") == (["a!", "b!", "c?"], 0)
    with pytest.raises(ValueError, match="suffix"):
        run(load().closure)


def test_a_function_that_has_stored_nothing_may_change(load, run):
    run(load().closure, "")
    assert run(load('make("!")', 'make("?")').closure) == (["a?", "b?"], 2)


def test_a_prompt_that_is_edited_while_a_stream_is_open_is_still_a_change(load, run, tmp_path):
    program = load()
    with TaskQueue(1) as queue:
        stream = queue.stream(program.short, "ab", journal=tmp_path / "job.db")
        next(stream)
        program.PROMPT = "Edited"
        list(stream)
    with pytest.raises(ValueError, match="PROMPT"):
        run(program.short)


@pytest.mark.parametrize(("old", "new"), [('"old"', '"new"'), ("str(1)", "str(2)")])
def test_a_file_that_was_edited_after_its_import_does_not_speak_for_the_old_code(load, run, old, new):
    program = load("text + suffix", f"text + {old}")
    with open(program.__file__, "w") as file:
        file.write(PROGRAM.replace("text + suffix", f"text + {new}"))
    linecache.clearcache()
    run(program.closure)
    with pytest.raises(ValueError, match="the code of inner"):
        run(load("text + suffix", f"text + {new}").closure)


def test_a_column_that_is_written_back_never_counts(run):
    frame = pytest.importorskip("pandas").DataFrame({"text": ["a", "b"]})

    def label(index):
        return frame.text[index]

    run(label, [0, 1])
    for labels in (["a", None], ["a", "b"]):
        frame["label"] = labels
        assert run(label, [0, 1])[1] == 0
    del frame["label"]
    assert run(label, [0, 1])[1] == 0


@pytest.mark.parametrize(("old", "new", "calls"), [("+ 1", "+ 2", 2), ("3", "4", 2), ("\n", "\n\n", 0)])
def test_with_no_source_the_compiled_code_is_compared(run, old, new, calls):
    def made(text):
        namespace = {"__name__": "__main__"}
        exec(textwrap.dedent(text), namespace)
        return namespace["add"]

    text = "BASE = 3\ndef add(n):\n    return BASE + n + 1"
    run(made(text), [1, 2])
    assert run(made(text.replace(old, new)), [1, 2], if_changed="redo")[1] == calls


def test_a_partial_of_a_built_in_function_is_known_by_its_arguments(run):
    from functools import partial

    run(partial(pow, 2), [3])
    with pytest.raises(ValueError, match="arguments"):
        run(partial(pow, 3), [3])


def test_data_that_contains_itself_or_is_large_is_compared_too(run):
    def make(number):
        table = [{"number": number}] * 20_000
        table.append(table)
        return lambda index: table[index]["number"]

    assert run(make(1), [0]) == ([1], 1)
    assert run(make(1), [0]) == ([1], 0)
    assert run(make(2), [0], if_changed="redo") == ([2], 1)


def test_items_that_match_nothing_are_warned_of(run, logged):
    run(str, range(100))
    run(str, range(100, 300))
    assert ["the items may have changed" in message for message in logged()] == [True]


def test_an_unknown_choice_is_refused(run):
    with pytest.raises(ValueError, match='"stop", "keep" or "redo"'):
        run(str, if_changed="ignore")


def test_what_a_run_has_altered_is_excused_only_as_it_left_it(tmp_path):
    rows = [{"text": "a"}, {"text": "b"}]

    def run():
        with TaskQueue(1) as queue:
            for index, task in queue.stream(
                lambda index: rows[index]["text"], [0, 1], journal=tmp_path / "job.db"
            ):
                rows[index]["label"] = task.result()
        return queue.stats().started

    assert (run(), run()) == (2, 0)
    rows[0]["text"] = "edited"
    with pytest.raises(ValueError, match="rows"):
        run()


def test_what_a_task_alters_after_the_loop_was_left_is_no_change(tmp_path):
    done = []
    has_begun = threading.Event()
    has_left = threading.Event()

    def work(item):
        has_begun.set() if item else has_begun.wait(20)
        if item and not has_left.is_set():
            current().signal.wait(20)
            has_left.wait(20)
        done.append(item)

    for _ in range(2):
        with TaskQueue(2) as queue:
            for _ in queue.stream(work, [0, 1], journal=tmp_path / "job.db"):
                break
            has_left.set()
    assert done[:2] == [0, 1]


def test_a_redo_in_a_notebook_is_found_by_a_new_process(load, run):
    program = load()
    run(program.label)
    program.PROMPT = "Other"
    run(program.label, if_changed="redo")
    assert run(load('"Label this"', '"Other"').label)[1] == 0


def test_keep_adopts_the_results_of_the_most_alike_function(load, run):
    run(load().closure)
    run(load('make("!")', 'make("?")').closure, "abc", if_changed="redo")
    with_a_print = load("        return text + suffix", "        print(text)\n        return text + suffix")
    assert run(with_a_print.closure, "abc", if_changed="keep") == (["a!", "b!", "c!"], 1)


def test_a_version_takes_the_place_of_the_function(run):
    assert run(str.upper, version=["prompt", 1]) == (["A", "B"], 2)
    assert run(str.lower, version=["prompt", 1]) == (["A", "B"], 0)
    with pytest.raises(ValueError, match="this changed: its version"):
        run(str.lower, version=["prompt", 2])
    with pytest.raises(TypeError, match="version must be plain data"):
        run(str.lower, version=object())


def test_what_cannot_be_read_is_named_in_the_log(load, run, caplog):
    caplog.set_level("INFO", "taskqueue")
    run(load().label)
    assert "cannot see inside lock" in caplog.text


def test_the_log_says_once_that_a_file_which_was_written_during_a_run_is_no_longer_compared(
    run, tmp_path, logged
):
    notes = tmp_path / "notes.txt"
    notes.write_text("")

    def note(item):
        return notes.write_text(notes.read_text() + item)

    assert (run(note, "a")[1], run(note, "ab")[1]) == (1, 1)
    assert ["the file in notes was written during this run" in it for it in logged()] == [True]
