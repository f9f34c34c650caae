"""Functions for worker processes, which import them by name."""

import os
import signal
import uuid
from pathlib import Path


def square_on_second_try(folder, number):
    mark = Path(folder, str(number))
    if number % 3 == 0 and not mark.exists():
        mark.touch()
        raise ConnectionError(number)
    return 100 // number, number * number


def die_once(folder, number):
    mark = Path(folder, "died")
    if number == 5 and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return number


def unique():
    return uuid.uuid4()


class Awkward(Exception):
    """Pickles, but does not unpickle, as many clients' errors."""

    def __init__(self, message, *, response):
        super().__init__(message)


def raise_awkward():
    raise Awkward("refused", response=None)
