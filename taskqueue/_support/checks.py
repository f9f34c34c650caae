"""Argument checks. Each names the argument, the value and what is allowed."""

import inspect
import math
import sys
from datetime import timedelta
from functools import partial
from inspect import CO_COROUTINE
from types import BuiltinFunctionType, FunctionType
from typing import TypeAlias

Duration: TypeAlias = float | timedelta


def number(name: str, value: object, allowed: str = "a finite number") -> float:
    if isinstance(value, bool | complex) or not (isinstance(value, int | float) or _is_other_number(value)):
        raise TypeError(f"{name} must be {allowed}, not {value!r}")
    try:
        result = float(value)  # type: ignore[arg-type]
    except OverflowError:
        result = math.inf
    if not math.isfinite(result):
        raise ValueError(f"{name} must be {allowed}, not {value!r}")
    return result


def _is_other_number(value: object) -> bool:
    """Such as a `Decimal`, or one of NumPy's. Whatever defines those has imported `numbers`."""
    return isinstance(value, getattr(sys.modules.get("numbers"), "Number", ()))


def amount(name: str, value: object, *, zero: bool = False, noun: str = "number") -> float:
    allowed = f"a finite {noun}, 0 or more" if zero else f"a finite {noun} above 0"
    result = number(name, value, allowed)
    if result < 0 or (result == 0 and not zero):
        raise ValueError(f"{name} must be {allowed}, not {value!r}")
    return result


def seconds(name: str, value: object, *, zero: bool = False) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    return amount(name, value, zero=zero, noun="timedelta or number of seconds")


def optional_seconds(name: str, value: object, *, zero: bool = False) -> float | None:
    return None if value is None else seconds(name, value, zero=zero)


def count(name: str, value: object, *, least: int = 1) -> int:
    allowed = f"a whole number, {least} or more"
    result = number(name, value, allowed)
    if result < least or not result.is_integer():
        raise ValueError(f"{name} must be {allowed}, not {value!r}")
    return value if isinstance(value, int) else int(result)


def optional_count(name: str, value: object) -> int | None:
    return None if value is None else count(name, value)


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    if not value.strip():
        raise ValueError(f"{name} must be a string that is not blank, not {value!r}")
    return value


def hook(name: str, value: object, *, optional: bool = True) -> None:
    if value is None and optional:
        return
    if not callable(value) or is_async(value):
        raise TypeError(f"{name} must be a plain function (it is called, never awaited), not {value!r}")


def error_rule(name: str, value: object, argument: str) -> None:
    """For an argument that says which errors are meant. `argument` is what a function for that is given."""
    if value is None or (callable(value) and not isinstance(value, type) and not is_async(value)):
        return
    classes = value if isinstance(value, tuple) else (value,)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise TypeError(
            f"{name} must be an exception class, a tuple of them, or a plain function of {argument}, "
            f"not {value!r}"
        )


def task_function(fn: object) -> None:
    if callable(fn):
        return
    if inspect.iscoroutine(fn):
        name = fn.__name__
        fn.close()  # Or Python adds a "never awaited" warning that points elsewhere.
        raise TypeError(
            f"fn must be a function, not the coroutine that {name}(...) made: "
            f"write add_async({name}, arg), not add_async({name}(arg))"
        )
    raise TypeError(
        f"fn must be callable, not {fn!r}: "
        "give the function first and uncalled, as in add(f, arg) or stream(f, items)"
    )


def is_async(fn: object) -> bool:
    """Whether calling `fn` is sure to do nothing but make a coroutine."""
    if type(fn) is FunctionType:  # Asked for every task, and `inspect` takes five times as long.
        return fn.__code__.co_flags & CO_COROUTINE != 0
    if type(fn) is BuiltinFunctionType or isinstance(fn, type):
        return False
    if isinstance(fn, partial):
        return is_async(fn.func)
    if inspect.ismethod(fn):
        return is_async(fn.__func__)
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def optional_flag(name: str, value: object) -> bool | None:
    if not isinstance(value, bool | None):
        raise TypeError(f"{name} must be True, False or None, not {value!r}")
    return value
