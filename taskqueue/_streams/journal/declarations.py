"""What a class statement says. What Python adds to a class is left out, as it varies between versions."""

import inspect
import re
import sys
from collections.abc import Iterator
from enum import Enum
from types import MethodDescriptorType, WrapperDescriptorType
from typing import Any

from .classes import loaded
from .digest import is_secret

_ADDED = re.compile(
    r"__\w+__|_abc_impl|_is_protocol|_is_runtime_protocol|_fields|_field_defaults|model_config"
)


def heading(kind: type) -> list[object]:
    """Its bases, docstring and fields, all of which a schema may put into a prompt."""
    return [kind.__bases__, _docstring(kind), list(_fields(kind))]


def methods(kind: type) -> Iterator[object]:
    return (it for it in list(vars(kind).values()) if is_method(it) and not _is_generated(it))


def constants(kind: type) -> dict[str, object]:
    if issubclass(kind, Enum):
        return {}  # Its members are its fields.
    members = vars(kind).copy()
    return {name: it for name, it in members.items() if not (is_method(it) or _ADDED.fullmatch(name))}


def is_method(member: object) -> bool:
    """A property is one too."""
    return hasattr(type(member), "__get__")


def _is_generated(member: Any) -> bool:
    if isinstance(member, WrapperDescriptorType | MethodDescriptorType):
        return True
    function = inspect.unwrap(getattr(member, "__func__", member))
    code = getattr(function, "__code__", None)
    return code is not None and (code.co_filename == "<string>" or code.co_name == "__annotate__")


def _docstring(kind: type) -> str:
    text = vars(kind).get("__doc__") or ""
    is_made_up = text.startswith(f"{kind.__name__}(") or text == "An enumeration."
    return "" if is_made_up else inspect.cleandoc(text.expandtabs())


def _fields(kind: Any) -> Iterator[object]:
    if issubclass(kind, Enum):
        yield from ((member.name, member.value) for member in kind)
    elif issubclass(kind, loaded("pydantic.main", "BaseModel")):
        yield dict(getattr(kind, "model_config", {}))
        for name, field in getattr(kind, "model_fields", {}).items():
            yield name, field.annotation, None if is_secret(name) else field
    else:
        for name, hint in _hints(kind).items():
            yield name, hint, _named_in(hint, kind)
        yield getattr(kind, "_field_defaults", None)


def _hints(kind: type) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(kind, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(kind)


def _named_in(hint: object, kind: type) -> list[object]:
    """A hint that is only text still stands for the classes that it names."""
    text = getattr(hint, "__forward_arg__", hint)
    if not isinstance(text, str):
        return []
    variables = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    return [variables[word] for word in re.findall(r"(?<![\w.'\"])\w+", text) if word in variables]
