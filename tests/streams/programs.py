"""Programs as people write them, each with edits that are a change and edits that are none.

To compare versions of Python, print recipes with each: python -m tests.streams.programs inheritance hints
"""

import json
import os
import runpy
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from taskqueue._streams.journal.recipe import Recipe


class Program(NamedTuple):
    """Its text defines `fn`. A change is (old, new, the part's name), and any other edit is (old, new)."""

    text: str
    edits: list[tuple[str, ...]]
    needs: tuple[str, ...] = ()


PROGRAMS = {
    "inheritance": Program(
        """
import abc, functools, logging, taskqueue

class Base(abc.ABC):
    model_name = "small"

    def __init__(self):
        self.__prompt = "Label"
        self.log = logging.getLogger("one")
        self.queue = taskqueue.TaskQueue(2)

    async def ask(self, text):
        self.log.info("%s", self.queue)
        return f"{self.__prompt} {text!r:>{self.width}} {self.model_name}"

    @functools.cached_property
    def width(self):
        return 10

    def report(self):
        return "done"

class Child(Base):
    async def ask(self, text):
        return await super().ask(text.strip())

fn = Child().ask
""",
        [
            ('"Label"', '"Sort"', "prompt"),
            ("!r:>", "!r:<", "the code of ask"),
            ('"small"', '"large"', "self.model_name"),
            ("return 10", "return 20", "the code of width"),
            ('"one"', '"two"'),
            ("Queue(2)", "Queue(8)"),
            ('"done"', '"over"'),
        ],
    ),
    "settings": Program(
        """
import argparse, collections, dataclasses, functools, os

@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    model: str
    workers: int

class Limits:
    TOKENS = 50
    THREADS = 3

class Step:
    _PREFIX = "First"
    def run(self, text):
        return self._PREFIX + text

class Options:
    def __init__(self, **values):
        self.values = values
    def __getattr__(self, name):
        return self.values[name]

parser = argparse.ArgumentParser()
parser.add_argument("--language", default="en")
parser.add_argument("--output", default="a.csv")
args = parser.parse_args([])
config = Config("small", workers=4)
options = Options(seed=1)
layers = collections.ChainMap({"top_p": 0.5})
STEPS = [Step()]
DATA = os.path.join(os.path.dirname(__file__), "data.txt")

def ask(api_key, style, text):
    steps = [step.run(text[: Limits.TOKENS]) for step in STEPS]
    return api_key, style, steps, config.model, args.language, options.seed, layers["top_p"], DATA

fn = functools.partial(ask, "key-1", "terse")
""",
        [
            ('"small"', '"large"', "config.model"),
            ('"en"', '"fr"', "args.language"),
            ("seed=1", "seed=2", "seed"),
            ("0.5", "0.9", "layers"),
            ("_PREFIX + text", "_PREFIX + text.lower()", "the code of run"),
            ('"First"', '"Next"', "Step._PREFIX"),
            ('"terse"', '"wordy"', "ask.style"),
            ("data.txt", "other.txt", "DATA"),
            ("TOKENS = 50", "TOKENS = 60", "Limits.TOKENS"),
            ("THREADS = 3", "THREADS = 5"),
            ("workers=4", "workers=8"),
            ("a.csv", "b.csv"),
            ("key-1", "key-2"),
        ],
    ),
    "scopes": Program(
        """
import json
model = "small"
text = "left by a loop"

def fn(row):
    text = row.text
    names = [model for model in row.models]
    return json.dumps([text + name for name in names]), (lambda: model)()
""",
        [('"small"', '"large"', "model"), ("left by a loop", "left by another")],
    ),
    "hints": Program(
        """
from __future__ import annotations
import dataclasses, enum
from typing import Any, Literal, NamedTuple, Optional, TypedDict

class Mood(str, enum.Enum):
    GOOD = "good"

class Span(NamedTuple):
    start: int = 0

class Detail(TypedDict):
    span: Optional[Span]
    more: dict[str, Any]

@dataclasses.dataclass
class Label:
    mood: Mood | None
    details: list[Detail]

Size = Optional[Literal["big", "little"]]

def fn(text):
    class Inner:
        tone: Literal["warm"]
    return Label, Inner, Size
""",
        [
            ('"good"', '"fine"', "the class Mood"),
            ("int = 0", "int = 1", "the class Span"),
            ('"little"', '"tiny"', "Size"),
            ('"warm"', '"cold"', "the code of fn"),
        ],
    ),
    "awkward objects": Program(
        """
import unittest.mock, weakref

class Proxy:
    def __getattribute__(self, name):
        raise RuntimeError("outside of a request")

class Entries(dict):
    __getattr__ = dict.__getitem__
    def __call__(self):
        pass

proxy, mock, dead = Proxy(), unittest.mock.MagicMock(), weakref.proxy(Entries())
mixed = [proxy, dead, "first"]
entries = Entries(model="small")
deep = []
for _ in range(2000):
    deep = [deep]
PROMPT = "Label"

def fn(text):
    return proxy.user, proxy, mock.ask(text), dead, mixed, entries.model, deep, undefined, PROMPT
""",
        [('"Label"', '"Sort"', "PROMPT"), ('"first"', '"last"', "mixed"), ('"small"', '"large"', "model")],
    ),
    "two lambdas": Program(
        "both = (lambda n: n + 1), (lambda n: n + 2)\nfn = both[0]",
        [("both[0]", "both[1]", "the code of <lambda>")],
    ),
    "a client inside": Program(
        """
import io, openai, pydantic, tenacity, tqdm

class Label(pydantic.BaseModel):
    name: str = pydantic.Field(description="One word", pattern="[a-z]+")

class Labeller:
    def __init__(self):
        self.client = openai.OpenAI(api_key="key-1", base_url="http://127.0.0.1:1", max_retries=0)
        self.bar = tqdm.tqdm(total=5, file=io.StringIO())
        self.model = "small"
        self.output = "a.csv"

    @tenacity.retry(stop=tenacity.stop_after_attempt(3))
    def ask(self, text):
        self.bar.update()
        return self.client.chat.completions.parse(model=self.model, response_format=Label)

fn = Labeller().ask
""",
        [
            ('"small"', '"large"', "self.model"),
            ("One word", "Two words", "the class Label"),
            ("[a-z]", "[a-y]", "the class Label"),
            ("key-1", "key-2"),
            ("total=5", "total=6"),
            ("attempt(3)", "attempt(4)"),
            ("a.csv", "b.csv"),
        ],
        needs=("openai", "tenacity", "tqdm"),
    ),
    "langchain": Program(
        """
import pydantic
from langchain_core.prompts import ChatPromptTemplate
from langchain_openai import ChatOpenAI

class Label(pydantic.BaseModel):
    mood: str

def tidy(label):
    return label.mood.lower()

prompt = ChatPromptTemplate.from_messages([("system", "Be terse"), ("user", "{text}")])
model = ChatOpenAI(model="small", temperature=0, api_key="key-1", base_url="http://127.0.0.1:1")
fn = (prompt | model.with_structured_output(Label) | tidy).invoke
""",
        [
            ("Be terse", "Be wordy", "self.first"),
            ('"small"', '"large"', "self.middle"),
            ("temperature=0", "temperature=1", "self.middle"),
            ("mood: str", "mood: int", "the class Label"),
            ("lower()", "upper()", "the code of tidy"),
            ("key-1", "key-2"),
        ],
        needs=("langchain_openai",),
    ),
    "tables": Program(
        """
import numpy, pandas

grid = numpy.zeros((20_000, 100))
grid[:, 1] = 5
frame = pandas.DataFrame({"text": ["a", None], "when": pandas.to_datetime(["2020-01-01"] * 2, utc=True)})
frame["kind"] = pandas.Categorical(["x", "y"])
frame["size"] = pandas.array([3, None], dtype="Int64")

def fn(index):
    return grid[index], frame.loc[index]
""",
        [
            ("= 5", "= 6", "grid"),
            ('"a"', '"b"', "column 'text'"),
            ("2020", "2021", "column 'when'"),
            ('"y"', '"z"', "column 'kind'"),
            ("[3,", "[4,", "column 'size'"),
            ("def fn", "frame['label'] = 1\ndef fn"),
        ],
        needs=("pandas",),
    ),
    "outside": Program(
        """
import os, pathlib

HERE = pathlib.Path(__file__).parent
os.environ.update(JOB_MODEL="small", JOB_OTHER="unused", JOB_API_KEY="key-1")
(HERE / "prompt.txt").write_text("Label")
(HERE / "prompts").mkdir(exist_ok=True)
(HERE / "prompts" / "style.txt").write_text("terse")
EXAMPLES = HERE / "examples.txt"
EXAMPLES.write_text("good and bad")
FOLDER = HERE / "prompts"
OPENAI_KEY = "sk-aaaaaaaaaaaaaaaaaaaaaa"
GITHUB_TOKEN = "ghp_bbbbbbbbbbbbbbbbbbbbb"
SORT_KEY = "name"
MODEL = "primary"

def fn(text):
    global MODEL
    if text is None:
        MODEL = "backup"
    files = open("prompt.txt").read(), EXAMPLES.read_text(), (FOLDER / "style.txt").read_text()
    return files, os.environ["JOB_MODEL"], os.getenv("JOB_API_KEY"), OPENAI_KEY, GITHUB_TOKEN, SORT_KEY, MODEL
""",
        [
            ('"Label"', '"Sort"', "the file 'prompt.txt'"),
            ("good and bad", "good", "the file in EXAMPLES"),
            ('"terse"', '"wordy"', "the file 'style.txt'"),
            ('"small"', '"large"', "JOB_MODEL"),
            ('"name"', '"size"', "SORT_KEY"),
            ('"primary"', '"other"', "MODEL"),
            ('"unused"', '"used"'),
            ("key-1", "key-2"),
            ("sk-aaa", "sk-ccc"),
            ("ghp_bbb", "ghp_ccc"),
        ],
    ),
    "an import": Program(
        """
import importlib, pathlib, sys

HERE = pathlib.Path(__file__).parent
(HERE / "job_prompts.py").write_text("PROMPT = 'Label'; STYLE = 'terse'; UNUSED = 1")
sys.path.insert(0, str(HERE))
sys.modules.pop("job_prompts", None)
importlib.invalidate_caches()

def fn(text):
    import json
    import job_prompts as prompts
    from job_prompts import PROMPT
    return json.dumps([PROMPT, prompts.STYLE])
""",
        [("'Label'", "'Sort'", "PROMPT"), ("'terse'", "'wordy'", "STYLE"), ("UNUSED = 1", "UNUSED = 2")],
    ),
    "what a run alters": Program(
        """
import collections

rows = [{"text": "first"}, {"text": "second"}]
cache = {}
stats = collections.Counter()
last = "none"
open("log.txt", "a").close()

def fn(text):
    global last
    last = text
    stats[last] += 1
    with open("log.txt", "a") as log, open("new.txt", "a") as new:
        log.write(text), new.write(text)
    return cache.setdefault(text, rows[0]["text"])

def in_the_loop(text):
    rows[0]["label"] = text
""",
        [('"first"', '"other"', "rows")],
    ),
    "large data": Program(
        """
words = {f"word {n}" for n in range(30_000)}
sizes = {word: [len(word)] for word in words}
texts = [f"text {n}" for n in range(100_000)]
texts[12_345] = "odd"
book = "a" * 9_000_001 + "b" + "a" * 9_000_000

def fn(text):
    return len(words), len(sizes), len(texts), len(book)
""",
        [('"odd"', '"even"', "texts"), ('"b"', '"c"', "book"), ("word {n}", "word {n or -1}", "words")],
    ),
    "configurations": Program(
        """
import configparser, jinja2, omegaconf, openai

template = jinja2.Template("Label {{ text }}{% if text %} briefly{% endif %}")
config = omegaconf.OmegaConf.create({"llm": {"model": "small", "stop": ["END"]}, "workers": 4, "todo": "???"})
whole = omegaconf.OmegaConf.create({"seed": 1, "todo": "???"})
parser = configparser.ConfigParser()
parser.read_dict({"model": {"temperature": "0.5"}})
client = openai.AzureOpenAI(
    api_key="key-1", api_version="1", azure_endpoint="http://127.0.0.1:1", azure_deployment="one"
)

def fn(text):
    return template.render(text=text), config.llm.model, config.llm.stop, whole, parser["model"], client.chat
""",
        [
            ("Label {{", "Sort {{", "template"),
            ("if text", "if not text", "template"),
            ('"small"', '"large"', "config.llm.model"),
            ('"END"', '"STOP"', "config.llm.stop"),
            ('"seed": 1', '"seed": 2', "whole['seed']"),
            ("0.5", "0.9", "temperature"),
            ('"one"', '"two"', "client"),
            ('"workers": 4', '"workers": 8'),
            ("key-1", "key-2"),
        ],
        needs=("jinja2", "omegaconf", "openai"),
    ),
    "templates in files": Program(
        """
import jinja2, pathlib

pathlib.Path("prompts").mkdir(exist_ok=True)
files = {"first": "Label {% include 'tone.j2' %}", "outer": "{% include 'inner.j2' %}", "other": "no"}
files |= {"inner": "terse {%- include 'innermost.j2' %}", "innermost": "in French", "tone": "kindly"}
files["tone"] += "{% if false %}{% include 'first.j2' %}{% endif %}"
for name, text in files.items():
    pathlib.Path(f"prompts/{name}.j2").write_text(text)
environment = jinja2.Environment(loader=jinja2.FileSystemLoader("prompts"))
outer = environment.get_template("outer.j2")

def fn(text):
    return environment.get_template("first.j2").render(), outer.render()
""",
        [
            ("Label", "Sort", "first.j2"),
            ("terse", "wordy", "inner.j2"),
            ("French", "Dutch", "innermost.j2"),
            ("kindly", "bluntly", "tone.j2"),
            ('"no"', '"yes"'),
        ],
        needs=("jinja2",),
    ),
    "large tables": Program(
        """
import datasets, pandas, polars, pyarrow

def columns(odd):
    return {"text": [odd if n == 7001 else f"text {n}" for n in range(12_000)], "number": range(12_000)}

by_pandas = pandas.DataFrame(columns("one"))
of_objects = pandas.Series(columns("two")["text"], dtype=object)
by_polars = polars.DataFrame(columns("three")).with_columns(kind=polars.col("text").cast(polars.Categorical))
by_arrow = pyarrow.table(columns("four"))
dataset = datasets.Dataset.from_dict(columns("five"))

def fn(text):
    return by_pandas.text[1], of_objects[1], by_polars[1], by_arrow[1], dataset[1]
""",
        [
            ('"one"', '"1"', "by_pandas"),
            ('"two"', '"2"', "of_objects"),
            ('"three"', '"3"', "by_polars"),
            ('"four"', '"4"', "by_arrow"),
            ('"five"', '"5"', "dataset"),
        ],
        needs=("datasets", "polars"),
    ),
}

# With this after it, a program can be run for some items.
RUN = """
import asyncio, contextlib, os, taskqueue

def work(text):
    with contextlib.suppress(Exception):
        if asyncio.iscoroutine(result := fn(text)):
            asyncio.run(result)

def run(items, dies_at=None):
    with taskqueue.TaskQueue(1) as queue:
        for text, _ in queue.stream(work, items, journal="job.db", buffersize=1):
            globals().get("in_the_loop", str)(text)
            if text == dies_at:
                os.kill(os.getpid(), 9)
    return queue.stats().started
"""


def recipe_of(text):
    """That of a script, in a new folder each time."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "job.py")
        script.write_text(text + "\nrecipe = Recipe(fn)\n")
        before = os.getcwd()
        os.chdir(folder)
        try:
            with mock.patch.dict(os.environ), mock.patch.object(sys, "path", sys.path.copy()):
                return runpy.run_path(str(script), {"Recipe": Recipe}, "__main__")["recipe"]
        finally:
            os.chdir(before)


if __name__ == "__main__":
    json.dump({name: recipe_of(PROGRAMS[name].text).parts for name in sys.argv[1:]}, sys.stdout)
