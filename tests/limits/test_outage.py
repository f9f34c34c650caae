"""Whose fault a failure is, as a table. `tests/scheduling/test_holds.py` has what a queue makes of it."""

from collections import defaultdict

import pytest

from taskqueue._admission.health import Blame, Health, History, Patience
from taskqueue._values.outcome import Kind, Outcome

KINDS = {
    "429": (Kind.REFUSED, 429),
    "500": (Kind.SERVER_ERROR, 500),
    "502": (Kind.UNREACHABLE, 502),
    "down": (Kind.UNREACHABLE, None),
    "slow": (Kind.TIMED_OUT, None),
    "404": (Kind.FAILED, 404),
    "bug": (Kind.FAILED, None),
    "pool": (Kind.CLIENT_BUSY, None),
    "401": (Kind.UNAUTHORIZED, 401),
    "broke": (Kind.EXHAUSTED, 429),
}
LETTERS = {Blame.TASK: "T", Blame.SERVER: "S", Blame.OTHER_HOST: "O"}


def play(story):
    """Each word is one attempt, in order: "ok", or task:failure. Either may end in @host."""
    outage, histories, blames = Health(Patience(900, 3600), has_many_hosts=True), defaultdict(History), ""
    for serial, word in enumerate(story.split(), 1):
        what, _, host = word.partition("@")
        if what == "ok":
            outage.note_success(Outcome(Kind.SUCCEEDED, host=host or None), serial)
            continue
        task, _, failure = what.partition(":")
        kind, status = KINDS[failure]
        outcome = Outcome(kind, error=OSError(), status=status, host=host or None)
        blames += LETTERS[outage.note_failure(outcome, serial, histories[task], task, serial, serial)]
    return blames, "gave up" if outage.gave_up_because else "held" if outage.held_since else "open"


@pytest.mark.parametrize(
    ("story", "blames", "state"),
    [
        # A server that has served turns everything away.
        *[(f"ok a:{it} b:{it} c:{it} a:{it}", "TTSS", "held") for it in ("500", "502", "down", "slow")],
        ("ok a:500 b:down c:slow", "TTS", "held"),
        ("ok a:down b:down c:down ok a:down", "TTST", "open"),
        ("ok a:down b:down ok c:down d:down", "TTTT", "open"),
        ("a:404 b:down c:down d:down", "TTTS", "held"),
        ("ok a:down b:down c:404 d:down", "TTTT", "open"),
        ("ok a:down b:bug c:pool d:down e:down", "TTTTS", "held"),
        # One task alone.
        *[(f"ok a:{it} a:{it} a:{it}", "TTS", "held") for it in ("502", "down")],
        *[(f"ok {f'a:{it} ' * 9}", "T" * 9, "open") for it in ("500", "slow")],
        (f"ok {'a:500 ' * 9} {'b:500 ' * 9}", "T" * 18, "open"),
        # Tasks that fail while others succeed stay at fault once those are done.
        ("a:500 b:500 ok a:500 b:500 a:500 b:500 a:500 b:500", "T" * 8, "open"),
        ("a:down ok a:down a:down a:down a:down", "T" * 5, "open"),
        ("a:500 ok a:down a:down a:down", "TTTS", "held"),
        ("a:500 ok a:500 a:down a:down a:down", "TTTTS", "held"),
        # An address that never answered.
        *[(f"a:{it} b:{it} c:{it} d:{it}", "TTTT", "open") for it in ("down", "slow", "500")],
        ("a:502 b:502 c:502", "TTS", "held"),
        ("a:502 " * 9, "T" * 9, "open"),
        # Refusals.
        ("a:429 a:429 a:429 a:429", "SSSS", "held"),
        ("a:429 ok a:429 a:429 a:429", "STSS", "held"),
        ("a:429 ok a:429 ok a:429 ok a:429 a:429 a:429", "STTTTT", "open"),
        # Several hosts.
        ("ok@x ok@y ok@z a:down@x b:down@y c:429@z", "OOO", "open"),
        ("ok@x ok@x ok@x ok@x ok@y a:down@x b:down@x c:down@x", "TTS", "held"),
        ("ok@x ok@x ok@x ok@x a:down@x b:down@x c:down@x ok@y", "TTS", "held"),
        (f"ok@x ok@x ok@y {'a:down@z ' * 9}", "O" * 9, "open"),
        ("ok@x a:down@y b:down@y c:down@y d:down@y", "OTTT", "open"),
        ("ok@x ok@y a:broke@z", "O", "open"),
        # Waiting cannot help.
        ("ok a:broke", "T", "gave up"),
        ("ok a:broke ok", "T", "open"),
        (" ".join(f"{n}:401" for n in range(49)), "T" * 49, "open"),
        (" ".join(f"{n}:401" for n in range(50)), "T" * 50, "gave up"),
        (" ok ".join(f"{n}:401" for n in range(50)), "T" * 50, "open"),
    ],
    ids=lambda value: value[:60],
)
def test_whose_fault_it_is(story, blames, state):
    assert play(story) == (blames, state)
