"""What a function's code says, comments and layout aside, and which names it reaches for."""

import __future__

import ast
import dis
import inspect
import linecache
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

Chain = tuple[str, ...]  # A name, and the attributes that follow it.
SUPER = "super()"  # It stands for a name.

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# These differ between versions of Python, or say nothing about what the code does.
_IGNORED_FIELDS = {"annotation", "ctx", "kind", "returns", "type_comment"}
_MANGLED = re.compile(r"_[^_]\w*?(__\w+)")


@dataclass
class Reading:
    """What one function's code comes to.

    Attributes:
        text: It differs if the code does.
        chains: What it reads.
        imports: For each name that an `import` inside it binds: the module, and any member taken from that.
            The name is a chain, as `import a.b` binds a dotted one.
    """

    text: str
    chains: set[Chain] = field(default_factory=set)
    imports: dict[Chain, tuple[str, Chain]] = field(default_factory=dict)


def read(function: Any) -> Reading:
    code = function.__code__
    for _ in range(2):
        if reading := _read(code, "".join(linecache.getlines(code.co_filename, function.__globals__))):
            return reading
        linecache.checkcache(code.co_filename)  # Its module may have been edited and reloaded.
    return Reading(repr(compiled(code)), _compiled_chains(code))


@lru_cache(maxsize=1024)
def operands_of(code: CodeType, *endings: str) -> frozenset[Any]:
    """Those of the instructions whose names have one of these endings, also in the functions inside it."""
    return frozenset(step.argval for step in _instructions_in(code) if step.opname.endswith(endings))


@lru_cache(maxsize=1024)
def _read(code: CodeType, text: str) -> Reading | None:
    with suppress(SyntaxError, ValueError, RecursionError):
        if node := _source_of(code, text):
            return _read_source(node, code)
    return None


def _read_source(node: Any, code: CodeType) -> Reading:
    """Its decorators are left out. Those that are the user's are read as the wrappers that they make."""
    reading = Reading(repr(_shape([type(node).__name__, node.args, node.body])))
    for statement in node.body if isinstance(node.body, list) else [node.body]:
        _note_chains(statement, reading)
    # Inside a class, Python stores `self.__prompt` under a longer name.
    names = (name for inner in _codes_in(code) for name in inner.co_names)
    stored = {match[1]: match[0] for name in names if (match := _MANGLED.fullmatch(name))}
    reading.chains = {tuple(stored.get(name, name) for name in chain) for chain in reading.chains}
    return reading


def _source_of(code: CodeType, text: str) -> ast.AST | None:
    """None unless it compiles to this code, as a file may have been edited since it was imported."""
    flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    nodes = [it for it in _functions_in(text).get(code.co_firstlineno, ()) if _may_be(it, code)]
    if len(nodes) != 1:
        return None
    for is_cell in (False, True):
        namesakes = (it for it in _compile(text, flags, is_cell) if it.co_firstlineno == code.co_firstlineno)
        if compiled(code) in map(compiled, namesakes):
            return nodes[0]
    return None


def _may_be(node: Any, code: CodeType) -> bool:
    """A line may have several lambdas."""
    if not isinstance(node, ast.Lambda):
        return bool(node.name == code.co_name)
    names = {getattr(it, "id", None) or getattr(it, "attr", None) for it in ast.walk(node)}
    used = (name for name in (*code.co_names, *code.co_freevars) if not name.startswith("_"))
    return code.co_name == "<lambda>" and names.issuperset(used)


@lru_cache(maxsize=32)
def _functions_in(text: str) -> dict[int, list[ast.AST]]:
    """By their first line, which is that of any decorator."""
    by_line: dict[int, list[ast.AST]] = {}
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, _FUNCTIONS):
            line = min(it.lineno for it in (node, *getattr(node, "decorator_list", ())))
            by_line.setdefault(line, []).append(node)
    return by_line


@lru_cache(maxsize=32)
def _compile(text: str, flags: int, is_cell: bool) -> list[CodeType]:
    """A notebook compiles each statement alone, which gives slightly different code."""
    tree = ast.parse(text)
    modules = [ast.Module([statement], []) for statement in tree.body] if is_cell else [tree]
    return [code for it in modules for code in _codes_in(compile(it, "", "exec", flags, dont_inherit=True))]


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _instructions_in(code: CodeType) -> Iterator[dis.Instruction]:
    return (step for inner in _codes_in(code) for step in dis.get_instructions(inner))


def _shape(node: Any) -> Any:
    if isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str):
        return inspect.cleandoc(node.value.value)  # type: ignore[attr-defined]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return ["f", *(_shape(part) for part in node.values if getattr(part, "value", None) != "")]
    if isinstance(node, ast.ClassDef):  # Its fields' types may be part of a prompt.
        hints = [it.annotation for it in node.body if isinstance(it, ast.AnnAssign)]
        return _shape([node.name, node.decorator_list, node.bases, node.keywords, node.body, hints])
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
    if isinstance(node, ast.Call) and _chain_of(node.func) == ("super",):
        return (SUPER,)
    return (node.id,) if isinstance(node, ast.Name) else None


def _note_chains(node: ast.AST, reading: Reading) -> None:
    if chain := _chain_of(node):
        if not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            reading.chains.add(chain)
        return
    if isinstance(node, ast.Import):
        reading.imports |= {tuple((it.asname or it.name).split(".")): (it.name, ()) for it in node.names}
    elif isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        reading.imports |= {(it.asname or it.name,): (module, (it.name,)) for it in node.names}
    for child in ast.iter_child_nodes(node):
        _note_chains(child, reading)


# With no source


def compiled(constant: object) -> object:
    if isinstance(constant, CodeType):
        return constant.co_code, constant.co_names, [compiled(member) for member in constant.co_consts]
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)


def _compiled_chains(code: CodeType) -> set[Chain]:
    """A chain is an instruction that loads a name, and those straight after it that load attributes."""
    chains: list[list[str]] = []
    chain: list[str] = []  # It counts only if it begins with a name, and so is in `chains`.
    for step in _instructions_in(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(step.argval)
        elif step.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")):
            # From Python 3.13, one instruction may load two names.
            for name in step.argval if isinstance(step.argval, tuple) else [step.argval]:
                chain = [name]
                chains.append(chain)
        elif step.opname != "EXTENDED_ARG":
            chain = []
    return set(map(tuple, chains))
