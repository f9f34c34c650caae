"""Running a function on a module as soon as the program has imported it, and never importing it for that."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .._support.compat import wait_for_import

Hook = Callable[[ModuleType], None]


class _Watcher:
    """A finder that finds nothing itself, but sees to it that a hook follows the real import."""

    def __init__(self) -> None:
        self.hooks: dict[str, Hook] = {}
        self._searching: set[str] = set()  # Python asks its finders under one lock.

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.hooks or name in self._searching:
            return None
        self._searching.add(name)  # Another finder of this kind may ask this one in turn.
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.hooks[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, hook: Hook) -> None:
        self._loader = loader
        self._hook = hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = self._loader
        module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._hook(module)


_watcher = _Watcher()


def when_imported(name: str, hook: Hook) -> None:
    """The hook may be called more than once."""
    _watcher.hooks[name] = hook
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    wait_for_import(name)
    if name in sys.modules:
        hook(sys.modules[name])
