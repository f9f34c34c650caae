"""Naming a class in a journal, and finding it again among those that the program has. Nothing is imported."""

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any


class UnknownClass(Exception):
    """Its message is the name."""


def loaded(module: str, name: str) -> Any:
    """A class of an optional package, or an empty tuple, of which nothing is an instance."""
    return getattr(sys.modules.get(module), name, ())


def short_name(thing: Any) -> str:
    return str(thing.__qualname__).rpartition("<locals>.")[2]


class Classes:
    """Those of one stream.

    Args:
        home: The module of the stream's function. It goes unnamed, so that its file may be moved.
        named: The classes that the function names. They come first, as a notebook may have older ones.
    """

    def __init__(self, home: str = "__main__", named: Iterable[type] = ()) -> None:
        self._home = home
        self._found = {self.name_of(kind): kind for kind in named}
        self._models: dict[tuple[str, frozenset[str]], type] = {}

    def name_of(self, kind: type) -> str:
        module = "" if kind.__module__ in (self._home, "__main__") else kind.__module__
        return f"{module}:{short_name(kind)}"

    def find(self, name: str, fits: Callable[[type], bool]) -> Any:
        kind = self._found.get(name)
        if kind is None or not fits(kind):
            kind = next(filter(fits, self._candidates(name)), None)
        if kind is None:
            raise UnknownClass(name.replace(":", ".").lstrip("."))
        self._found[name] = kind
        return kind

    def find_model(self, name: str, fields: frozenset[str], fits: Callable[[type], bool]) -> Any:
        """Models that a program makes as it runs often share a name, so one with these fields comes first."""
        if (name, fields) not in self._models:
            namesakes: Iterator[Any] = filter(fits, chain([self.find(name, fits)], self._candidates(name)))
            matching = (kind for kind in namesakes if fields <= kind.model_fields.keys())
            self._models[name, fields] = next(matching, None) or self.find(name, fits)
        return self._models[name, fields]

    def _candidates(self, name: str) -> Iterator[type]:
        module, _, path = name.partition(":")
        for place in [module] if module else [self._home, "__main__"]:
            thing: Any = sys.modules.get(place)
            for part in path.split("."):
                thing = getattr(thing, "__dict__", {}).get(part)  # `getattr` would set off a lazy import.
            if isinstance(thing, type):
                yield thing
        # It was made inside a function, or has been moved. The latest is the likeliest.
        namesakes = [kind for kind in _all_classes() if short_name(kind) == path]
        yield from (kind for kind in reversed(namesakes) if self.name_of(kind) == name)
        if len(namesakes) == 1:
            yield namesakes[0]


def _all_classes() -> list[type]:
    found: dict[int, type] = {}
    unvisited: list[type] = [object]
    while unvisited:
        subclasses: list[type] = type.__subclasses__(unvisited.pop())
        for kind in subclasses:
            if id(kind) not in found:
                found[id(kind)] = kind
                unvisited.append(kind)
    return list(found.values())
