"""What a function's code says, comments and layout aside, and which names it reaches for."""

import ast
import dis
import inspect
import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

Chain = tuple[str, ...]  # A name, and the attributes that follow it.

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# These differ between versions of Python, or say nothing about what the code does.
_IGNORED_FIELDS = {"annotation", "ctx", "decorator_list", "kind", "returns", "type_comment"}
_COLLECTING = {"add", "append", "appendleft", "discard", "extend", "insert", "pop", "popleft", "remove"}


@dataclass
class Reading:
    """What one function's code comes to.

    Attributes:
        text: It differs if the code does.
        chains: What it reads.
        altered: What it assigns to, or adds to.
    """

    text: str
    chains: set[Chain] = field(default_factory=set)
    altered: set[Chain] = field(default_factory=set)


def read(function: Any) -> Reading:
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    nodes = [node for node in _functions_in(text).get(code.co_firstlineno, ()) if _is_source_of(node, code)]
    if not nodes:
        return Reading(repr(_compiled(code)), set(_compiled_chains(code)))
    reading = Reading(repr([_shape(node) for node in nodes]))
    for node in nodes:
        for statement in _body_of(node):
            _note_chains(statement, reading)
    return reading


@lru_cache(maxsize=32)
def _functions_in(text: str) -> dict[int, list[Any]]:
    """By their first line, which is that of any decorator."""
    by_line: dict[int, list[Any]] = {}
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return by_line
    for node in ast.walk(tree):
        if isinstance(node, _FUNCTIONS):
            line = min(it.lineno for it in (node, *getattr(node, "decorator_list", ())))
            by_line.setdefault(line, []).append(node)
    return by_line


def _body_of(node: Any) -> list[ast.AST]:
    return node.body if isinstance(node.body, list) else [node.body]


def _is_source_of(node: Any, code: CodeType) -> bool:
    """A line may have several lambdas, and a file may have been edited since it was imported."""
    if getattr(node, "name", "<lambda>") != code.co_name:
        return False
    inside = [it for statement in _body_of(node) for it in _compiled_nodes(statement)]
    if isinstance(node, ast.Lambda):
        names = {getattr(it, "id", None) or getattr(it, "attr", None) for it in inside}
        if not names.issuperset(name for name in (*code.co_names, *code.co_freevars) if name[0] != "_"):
            return False
    compiled = "".join(_texts_in(code))
    written = (it.value for it in inside if isinstance(it, ast.Constant) and isinstance(it.value, str))
    return all(text in compiled for text in written if "%" not in text)  # Some formats are split up.


def _compiled_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Leaves out the text that the compiler may."""
    if isinstance(node, ast.Assert) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        return
    if isinstance(node, ast.If) and isinstance(node.test, ast.Constant):
        return
    yield node
    for name, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and name not in ("annotation", "returns"):
                yield from _compiled_nodes(child)


def _texts_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple | frozenset):
        for member in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _texts_in(member)


def _shape(node: Any) -> Any:
    if isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str):
        return inspect.cleandoc(node.value.value)  # type: ignore[attr-defined]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return ["f", *(_shape(part) for part in node.values if getattr(part, "value", None) != "")]
    if isinstance(node, list):
        return [_shape(member) for member in node]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS)
    return type(node).__name__, [(name, _shape(value)) for name, value in fields if value not in (None, [])]


def _chain_of(node: ast.AST) -> Chain | None:
    if isinstance(node, ast.Attribute):
        start = _chain_of(node.value)
        return start and (*start, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else None


def _note_chains(node: ast.AST, reading: Reading) -> None:
    chain = _chain_of(node)
    is_target = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
    if chain is not None:
        (reading.altered if is_target else reading.chains).add(chain)
        return
    if isinstance(node, ast.Subscript) and is_target and (table := _chain_of(node.value)):
        # One entry that is set by name leaves the others to be compared.
        reading.altered.add(
            (*table, f"[{node.slice.value!r}]") if isinstance(node.slice, ast.Constant) else table
        )
    if isinstance(node, ast.Call) and (called := _chain_of(node.func)) and called[-1] in _COLLECTING:
        reading.altered.add((*called[:-1], "()"))
    for child in ast.iter_child_nodes(node):
        _note_chains(child, reading)


# With no source


def _compiled(constant: object) -> object:
    if isinstance(constant, CodeType):
        return constant.co_code, constant.co_names, [_compiled(member) for member in constant.co_consts]
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _compiled_chains(code: CodeType) -> Iterator[Chain]:
    chain: Chain = ()
    for step in dis.get_instructions(code):
        if chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain = (*chain, step.argval)
        elif step.opname != "EXTENDED_ARG":
            if chain:
                yield chain
            is_name = step.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST"))
            names = (step.argval if isinstance(step.argval, tuple) else (step.argval,)) if is_name else ()
            yield from ((name,) for name in names[:-1])
            chain = names[-1:]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _compiled_chains(constant)
