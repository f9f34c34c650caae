"""Telling the user's own code from a library's. A walk that went into libraries would reach everything."""

import os
import sys
import sysconfig
from importlib.util import find_spec
from types import FunctionType, ModuleType
from typing import Any

_STANDARD_LIBRARY = os.path.realpath(sysconfig.get_path("stdlib")) + os.sep


class OwnCode:
    """`package` is that of the task's function, and is the user's even if it is installed."""

    def __init__(self, package: str | None) -> None:
        self._package = package
        self._verdicts = {"__main__": True}

    def has(self, thing: Any) -> bool:
        """It takes a function, a class or a module."""
        if isinstance(thing, FunctionType):
            name = str(thing.__globals__.get("__name__"))  # A wrapper's `__module__` is borrowed.
        else:
            name = thing.__name__ if isinstance(thing, ModuleType) else str(thing.__module__)
        if name not in self._verdicts:
            self._verdicts[name] = self._has_module(name)
        return self._verdicts[name]

    def has_package(self, package: str) -> bool:
        """It does not import the package, as a library may be slow to load, or optional."""
        if package in sys.modules:
            return self.has(sys.modules[package])
        spec = find_spec(package)
        if spec is None:
            return False
        place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
        return os.path.exists(place) and self._has_place(package, place)

    def _has_module(self, name: str) -> bool:
        package = name.partition(".")[0]
        about = getattr(sys.modules.get(name), "__dict__", {})
        place = about.get("__file__") or next(iter(about.get("__path__", ())), None)
        if place is None:
            return package not in sys.stdlib_module_names and package not in sys.modules
        return self._has_place(package, place)

    def _has_place(self, package: str, place: str) -> bool:
        """`place` is the file or the folder of a module of that package."""
        if "site-packages" in place or "dist-packages" in place:
            return package == self._package
        return package != "taskqueue" and not os.path.realpath(place).startswith(_STANDARD_LIBRARY)
