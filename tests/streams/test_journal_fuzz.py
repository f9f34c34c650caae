"""Whatever a journal holds in place of a result, reading it imports nothing and runs no code."""

import json
import random
import sys
import warnings
from contextlib import suppress
from copy import deepcopy

import pytest

from taskqueue._streams.journal import plain
from taskqueue._streams.journal.classes import Classes
from tests.support.machines import IS_SOAK

from .plain_values import VALUES
from .test_journal_objects import Checked, value

pytestmark = pytest.mark.slow

NONSENSE = [None, True, -1, 2**40, 1e300, "", "O", "V999999999", "../..", [], {}, [[]], {"$": 1}]
NAMES = ["this:s", "os:system", "subprocess:Popen", "builtins:type", f"{__name__}:Trap", ":Trap"]


class Trap:
    made = 0

    def __new__(cls, *args, **kwargs):
        cls.made += 1


def places_in(tree):
    """Each container, with each of its keys."""
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield tree, key
        yield from places_in(tree[key])


def mangled(draw, classes):
    samples = value(draw), value(draw), draw.choice(VALUES)
    tree, *others = (json.loads(plain.dumps([it], classes).decode(errors="replace")) for it in samples)
    spare_places = list(places_in(others))
    for _ in range(draw.randint(1, 2)):
        container, key = draw.choice(list(places_in(tree)))
        spare, spare_key = draw.choice(spare_places)
        if isinstance(key, str) and isinstance(spare_key, str) and draw.random() < 0.5:
            container[spare_key] = container.pop(key)
        else:
            container[key] = deepcopy(
                draw.choice([spare[spare_key], draw.choice(NONSENSE), draw.choice(NAMES)])
            )
    return json.dumps(tree).encode()


@pytest.mark.parametrize("seed", range(40 if IS_SOAK else 2))
def test_a_mangled_result_is_an_error_or_plain_data(seed):
    draw = random.Random(seed)
    classes = Classes()
    read = plain.reader(classes)
    was_imported = "this" in sys.modules
    results = []
    for _ in range(500):
        data = mangled(draw, classes)
        made_before = Checked.made
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results.append(read(data))
        assert (Checked.made, Trap.made) == (made_before, 0), data
    assert ("this" in sys.modules) == was_imported
    assert 50 < len(results) < 450
