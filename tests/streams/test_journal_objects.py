"""Everyday objects, as items and as results."""

import dataclasses
import enum
import random
import typing
import uuid
from collections import namedtuple
from datetime import datetime, timezone
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest

from taskqueue import TaskQueue
from tests.support.scripts import output_of

pytestmark = pytest.mark.slow

np = pytest.importorskip("numpy")
pd = pytest.importorskip("pandas")
pydantic = pytest.importorskip("pydantic")

T = typing.TypeVar("T")
Pair = namedtuple("Pair", "left right")


class Mood(str, enum.Enum):
    GOOD = "good"
    BAD = "bad"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    content: object


@dataclasses.dataclass
class Checked:
    content: object

    def __post_init__(self):
        Checked.made += 1


Checked.made = 0


class Model(pydantic.BaseModel, extra="allow"):
    content: typing.Any
    note: str = "none"


class Page(pydantic.BaseModel, typing.Generic[T]):
    content: T


def leaf(draw):
    number = draw.randrange(4)
    return draw.choice(
        [
            number,
            float(number),
            str(number),
            list(Mood)[number % 2],
            Access(number),
            uuid.UUID(int=number),
            Path(f"folder/{number}"),
            PurePosixPath(f"folder/{number}"),
            PureWindowsPath(f"C:/{number}"),
            datetime(2020, 1, 1 + number, tzinfo=timezone.utc),
            pydantic.SecretStr(f"secret {number}"),
            pydantic.HttpUrl(f"https://example.org/{number}"),
            np.int32(number),
            np.float64(number),
            np.bool_(number),
            np.str_("x" * number),
            np.datetime64(number, "D"),
            np.arange(2 * number, dtype=">i2").reshape(number, 2).T,
            np.array([None, "x" * number, [number]], dtype=object),
            np.array([(number, 0.5)], dtype=[("a", "i1"), ("b", "f4")]),
            pd.Timestamp(number),
            pd.Timestamp(number, unit="s", tz="Europe/Paris"),
            pd.Timedelta(number),
            pd.NaT,
            pd.NA,
            pd.Series({"text": "x" * 500 + str(number), "score": 0.5}, name=7),
            pd.Series([number, 2], index=[10, 20]),
        ]
    )


def value(draw, depth=2):
    if not depth or draw.random() < 0.3:
        return leaf(draw)
    inner = value(draw, depth - 1)
    makers = [Frozen, Checked, lambda it: [it], lambda it: {"key": it}, lambda it: Pair(it, 1)]
    makers += [lambda it: Model(content=it), lambda it: Model(content=1, more=it)]
    makers += [lambda it: Page[Model](content=Model(content=it))]
    return draw.choice(makers)(inner)


def outline(thing):
    """Equal for two values only if they are equal, and of the same types all the way down."""
    if isinstance(thing, pydantic.BaseModel):
        inside = outline(dict(thing)), sorted(thing.model_fields_set)
    elif dataclasses.is_dataclass(thing):
        inside = outline(thing.content)
    elif isinstance(thing, dict | pd.Series):
        inside = [(key, outline(it)) for key, it in thing.items()], getattr(thing, "name", None)
    elif isinstance(thing, list | tuple):
        inside = [outline(member) for member in thing]
    else:
        inside = thing.get_secret_value() if isinstance(thing, pydantic.SecretStr) else repr(thing)
    return type(thing), str(getattr(thing, "dtype", "")), inside


@pytest.fixture
def run(tmp_path):
    def run(fn, items, **how):
        with TaskQueue(2) as queue:
            pairs = queue.stream(fn, items, journal=tmp_path / "job.db", ordered=True, **how)
            results = [task.result() for _, task in pairs]
        return results, queue.stats().started

    return run


def same(item):
    return item


@pytest.mark.parametrize("seed", range(3))
def test_every_kind_comes_back_as_it_was_and_unequal_items_are_never_confused(run, seed):
    draw = random.Random(seed)
    values = [value(draw) for _ in range(300)]
    run(same, values)
    draw.shuffle(values)
    made = Checked.made
    results, calls = run(same, values)
    assert list(map(outline, results)) == list(map(outline, values))
    assert (calls, Checked.made) == (0, made)


@pytest.mark.parametrize(
    "rows_of",
    [
        lambda it: it.itertuples(),
        lambda it: (row for _, row in it.iterrows()),
        lambda it: it.to_dict("records"),
    ],
    ids=["itertuples", "iterrows", "records"],
)
def test_rows_of_a_frame_are_known_by_all_their_content(run, rows_of):
    frame = pd.DataFrame({"text": ["x" * 500 + end for end in "ab"], "score": [1.5, None]})
    frame["at"] = pd.to_datetime(["2020-01-01", None])
    run(same, rows_of(frame))
    frame.loc[0, "text"] = "x" * 500 + "c"
    results, calls = run(same, rows_of(frame))
    assert calls == 1
    assert repr(results) == repr(list(rows_of(frame)))


def test_a_new_column_of_a_frame_that_the_function_names_is_no_change(run):
    frame = pd.DataFrame({"text": ["a", "b"]})

    def shout(index):
        return frame.loc[index, "text"].upper()

    frame["label"], _ = run(shout, frame.index)
    assert run(shout, frame.index) == (["A", "B"], 0)
    frame.loc[0, "text"] = "c"
    with pytest.raises(ValueError, match="frame column 'text'"):
        run(shout, frame.index)


def test_a_categorical_series_keeps_its_order_and_its_unused_categories(run):
    sizes = pd.Series(["big", None], dtype=pd.CategoricalDtype(["small", "medium", "big"], ordered=True))
    values = [sizes, sizes.value_counts()]
    run(same, values)
    results, calls = run(same, values)
    assert calls == 0
    for result, expected in zip(results, values, strict=True):
        pd.testing.assert_series_equal(result, expected)


def test_a_models_descriptions_are_part_of_the_prompt(run):
    def asking(description):
        class Label(pydantic.BaseModel):
            name: str = pydantic.Field(description=description)

        return lambda text: Label(name=text)

    run(asking("one word"), "a")
    fn = asking("one word")
    assert run(fn, "a") == ([fn("a")], 0)
    with pytest.raises(ValueError, match="the class Label"):
        run(asking("two words"), "a")


def test_a_parsed_reply_of_openai_comes_back_in_another_process(tmp_path):
    pytest.importorskip("openai")
    program = f"""
        import httpx2, openai, pydantic

        class Label(pydantic.BaseModel):
            name: str

        def answer(request):
            message = {{"role": "assistant", "content": '{{"name": "good"}}'}}
            choice = {{"index": 0, "finish_reason": "stop", "message": message}}
            return httpx2.Response(200, json={{"id": "1", "created": 1, "model": "m", "choices": [choice]}})

        client = httpx2.Client(transport=httpx2.MockTransport(answer))
        llm = openai.OpenAI(api_key="dummy", base_url="http://127.0.0.1:9", http_client=client)

        def ask(text):
            return llm.chat.completions.parse(model="m", messages=[], response_format=Label)

        with TaskQueue(1) as queue:
            [(_, task)] = queue.stream(ask, ["a"], journal={str(tmp_path / "job.db")!r})
        reply, fresh = task.result(), ask("a")
        print(queue.stats().started, reply == fresh, type(reply) is type(fresh))
        print(reply.choices[0].message.parsed == Label(name="good"))
    """
    assert output_of(program) == ["1", "True", "True", "True"]
    assert output_of(program) == ["0", "True", "True", "True"]


def test_opening_a_journal_imports_nothing(run, tmp_path):
    run(np.int64, [1])
    words = output_of(f"""
        import logging; logging.disable()
        try:
            list(TaskQueue(1).stream(int, [1], journal={str(tmp_path / "job.db")!r}, if_changed="keep"))
        except ValueError as error:
            print("needs numpy" in str(error), bool({{"numpy", "pandas", "pydantic"}} & sys.modules.keys()))
    """)
    assert words == ["True", "False"]
