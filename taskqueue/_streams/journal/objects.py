"""Everyday objects, taken apart into plain data and put together again. This is part of the format.

An object is rebuilt without calling its class, so a file can make nothing but these kinds.
"""

import dataclasses
import pathlib
import sys
from collections import namedtuple
from collections.abc import Callable
from enum import Enum
from functools import cached_property, lru_cache
from types import GenericAlias
from typing import Any, TypeVar
from uuid import UUID

from . import tables
from .classes import Classes, UnknownClass, loaded

_PATHS = {
    kind.__name__: kind for kind in (pathlib.PurePosixPath, pathlib.PureWindowsPath, type(pathlib.Path()))
}


def take_apart(value: Any, classes: Classes, is_identity: bool) -> tuple[str, Any] | None:
    """Gives a tag and the content. An identity leaves out what equal objects may differ in."""
    kind = type(value)
    if isinstance(value, Enum):
        return "$enum", [classes.name_of(kind), value.value]
    if _is_named_tuple(kind):
        return "$namedtuple", [classes.name_of(kind), list(value._fields), list(value)]
    if _is_model(kind):
        return "$model", _model_parts(value, classes, is_identity)
    if dataclasses.is_dataclass(kind):
        fields = {
            it.name: getattr(value, it.name) for it in dataclasses.fields(kind) if hasattr(value, it.name)
        }
        others = {} if is_identity else _other_attributes(value, fields)
        return "$dataclass", [classes.name_of(kind), fields, *([others] if others else [])]
    if _is_secret(kind):
        return "$secret", [classes.name_of(kind), value.get_secret_value()]
    if _is_url(kind):
        return "$url", [classes.name_of(kind), str(value)]
    if _PATHS.get(kind.__name__) is kind:
        return "$path", ["Path" if isinstance(value, pathlib.Path) else kind.__name__, str(value)]
    if kind is UUID:
        return "$uuid", str(value)
    return tables.take_apart(value, is_identity)


def readers(classes: Classes) -> dict[str, Callable[[Any], Any]]:
    """For each tag, what makes the object from its content."""
    return {
        "$enum": lambda parts: classes.find(parts[0], lambda it: issubclass(it, Enum))(parts[1]),
        "$namedtuple": lambda parts: _named_tuple(classes, *parts),
        "$model": lambda parts: _model(classes, *parts),
        "$dataclass": lambda parts: _dataclass(classes, *parts),
        "$secret": lambda parts: classes.find(parts[0], _is_secret)(parts[1]),
        "$url": lambda parts: classes.find(parts[0], _is_url)(parts[1]),
        "$path": lambda parts: (_PATHS | {"Path": pathlib.Path})[parts[0]](parts[1]),
        "$uuid": UUID,
    }


def _other_attributes(instance: object, fields: dict[str, Any]) -> dict[str, Any]:
    """Those that a `__post_init__` has set, for example. A cached property makes its own again."""
    return {
        name: value
        for name, value in getattr(instance, "__dict__", {}).items()
        if name not in fields
        and not name.endswith("__")
        and not isinstance(getattr(type(instance), name, None), cached_property)
    }


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _is_model(kind: type) -> bool:
    return issubclass(kind, loaded("pydantic.main", "BaseModel")) and hasattr(kind, "model_fields")


def _is_secret(kind: type) -> bool:
    return issubclass(kind, (loaded("pydantic.types", "SecretStr"), loaded("pydantic.types", "SecretBytes")))


def _is_url(kind: type) -> bool:
    return issubclass(kind, loaded("pydantic.networks", "AnyUrl"))


def blanks_for(model: Any) -> dict[str, None]:
    """The fields of a pydantic model that differ in every run, and that its `==` leaves out.

    LangChain gives a message a random id, unless the program has chosen one.
    """
    is_message = isinstance(model, loaded("langchain_core.messages.base", "BaseMessage"))
    return {"id": None} if is_message and "id" not in model.model_fields_set else {}


def _model_parts(model: Any, classes: Classes, is_identity: bool) -> list[Any]:
    kind = type(model)
    generic = kind.__pydantic_generic_metadata__
    name = classes.name_of(generic["origin"] or kind)
    fields = {field: vars(model)[field] for field in kind.model_fields if field in vars(model)}
    parts = [name, fields, model.__pydantic_extra__, model.__pydantic_private__]
    if is_identity:
        fields |= blanks_for(model)
        return parts
    arguments = [_name_of_argument(it, classes) for it in generic["args"]]
    return [*parts, sorted(model.__pydantic_fields_set__), kind.__name__, arguments]


def _name_of_argument(argument: object, classes: Classes) -> str | list[str] | None:
    if isinstance(argument, TypeVar):
        return [argument.__module__, argument.__name__]
    return (
        classes.name_of(argument)
        if type(argument) is not GenericAlias and isinstance(argument, type)
        else None
    )


def _find_argument(name: Any, classes: Classes) -> object:
    if isinstance(name, str):
        return classes.find(name, callable)
    variable = getattr(sys.modules.get(name[0]), "__dict__", {}).get(name[1])
    if not isinstance(variable, TypeVar):
        raise UnknownClass(name[1])
    return variable


def _model(
    classes: Classes,
    name: str,
    fields: dict[str, Any],
    extra: Any,
    private: Any,
    given: list[str],
    own_name: str,
    arguments: list[Any],
) -> Any:
    kind = classes.find_model(name, frozenset(fields), _is_model)
    model = object.__new__(_with_arguments(classes, kind, own_name, arguments) if arguments else kind)
    object.__setattr__(model, "__dict__", fields)
    object.__setattr__(model, "__pydantic_extra__", extra)
    object.__setattr__(model, "__pydantic_private__", private)
    object.__setattr__(model, "__pydantic_fields_set__", set(given))
    return model


def _with_arguments(classes: Classes, origin: Any, own_name: str, arguments: list[Any]) -> Any:
    """If they cannot be found the origin will do, as pydantic compares by that."""
    if None in arguments:
        return next((it for it in origin.__subclasses__() if it.__name__ == own_name), origin)
    try:
        return origin[tuple(_find_argument(name, classes) for name in arguments)]
    except UnknownClass:
        return origin


def _dataclass(
    classes: Classes, name: str, fields: dict[str, Any], others: dict[str, Any] | None = None
) -> Any:
    kind = classes.find(name, dataclasses.is_dataclass)
    if not fields.keys() <= {field.name for field in dataclasses.fields(kind)}:
        raise UnknownClass(f"{kind.__name__} with the fields that it had")
    instance = object.__new__(kind)
    for field, value in fields.items():
        object.__setattr__(instance, field, value)
    if others:
        vars(instance).update(others)
    return instance


def _named_tuple(classes: Classes, name: str, fields: list[str], values: list[Any]) -> Any:
    try:
        kind = classes.find(name, lambda it: _is_named_tuple(it) and list(it._fields) == fields)  # type: ignore[attr-defined]
    except UnknownClass:
        kind = _stand_in(name, tuple(fields))
    return tuple.__new__(kind, values)


@lru_cache(maxsize=64)
def _stand_in(name: str, fields: tuple[str, ...]) -> type:
    module, _, path = name.partition(":")
    return namedtuple(path.rpartition(".")[2], fields, rename=True, module=module or "__main__")
