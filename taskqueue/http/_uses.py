"""What a function does with the variables it did not make itself, read from its bytecode.

Nothing else tells a buffer that is uploaded from one that is logged to: afterwards, both stand at their end.
"""

import dis
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from types import CodeType

_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANT_LOADS = ("LOAD_CONST", "KW_NAMES")


@dataclass(frozen=True)
class Use:
    name: str
    is_global: bool
    attributes: tuple[str, ...]  # ("log", "write") in `self.log.write(line)`
    is_file_keyword: bool  # `print(line, file=log)`


@lru_cache(maxsize=256)
def uses_in(code: CodeType) -> tuple[Use, ...]:
    """Each use of a parameter, a closure's variable or a global, except as in `next(name)`."""
    parameters = set(code.co_varnames) - set(code.co_cellvars)
    return tuple(use for part in _parts(code) for use in _uses(part, parameters if part is code else set()))


def keywords_in(code: CodeType) -> set[object]:
    """The keywords of the calls in a function, among other constants."""
    constants = [constant for part in _parts(code) for constant in part.co_consts]
    return {name for names in constants if isinstance(names, tuple) for name in names}


def _parts(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _parts(constant)


def _uses(code: CodeType, parameters: set[str]) -> Iterator[Use]:
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
    for index, step in enumerate(steps):
        if step.opname in _VARIABLE_LOADS:
            names = [step.argval]
        elif "LOAD_FAST" in step.opname:  # From Python 3.13, one instruction can name two variables.
            named = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            yield from (Use(name, False, (), False) for name in named[:-1] if name in parameters)
            names = [name for name in named[-1:] if name in parameters]
        else:
            continue
        if steps[index - 1].opname == "LOAD_GLOBAL" and steps[index - 1].argval in ("next", "anext"):
            continue
        rest = steps[index + 1 : index + 12]
        path = tuple(load.argval for load in takewhile(lambda load: load.opname in _ATTRIBUTE_LOADS, rest))
        loads = takewhile(lambda load: load.opname in _CONSTANT_LOADS, rest[len(path) :])
        constants = [code.co_consts[load.arg or 0] for load in loads]
        is_file = any(isinstance(keywords, tuple) and "file" in keywords for keywords in constants)
        yield from (Use(name, step.opname == "LOAD_GLOBAL", path, is_file) for name in names)
