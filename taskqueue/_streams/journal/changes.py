"""Comparing a function's recipe with those that made a journal's results."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from .recipe import NAME, Recipe

IfChanged = Literal["stop", "keep", "redo"]
_MOST_NAMED = 5
_INSIDE = (".", "[", " column ")


class Maker(NamedTuple):
    """One version of the function, as the file has it.

    Attributes:
        parts: Its recipe. Format 1 kept only the name.
        altered: The names of the parts that its runs have altered.
    """

    number: int
    parts: Mapping[str, str]
    altered: frozenset[str] = frozenset()

    @property
    def is_only_named(self) -> bool:
        return "" in self.altered

    def changes(self, parts: Mapping[str, str], altered: Iterable[str]) -> list[str]:
        if self.is_only_named:
            return [] if parts[NAME] == self.parts[NAME] else [NAME]
        ignored = self.altered.union(altered)
        insides = tuple(name + mark for name in ignored for mark in _INSIDE)
        changed = (
            it for it in differences(self.parts, parts) if it not in ignored and not it.startswith(insides)
        )
        # A column that is new is how results are written back.
        return [name for name in changed if name in self.parts or " column " not in name]


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]


def altered_between(start: Recipe, now: Recipe) -> set[str]:
    """What has changed during a run. Code and text are left out, as those may be the user's edits."""
    altered = set()
    for name in set(differences(start.parts, now.parts)) - start.texts:
        table = name.partition("[")[0]
        # A dict that began empty is the run's own, whichever entries it comes to have.
        began_empty = not any(other.startswith(f"{table}[") for other in start.parts)
        altered.add(table if began_empty else name)
    return {name for name in altered if not name.startswith(("the code of ", "the class "))}


def stop_error(path: str, maker: Maker, parts: Mapping[str, str], changes: list[str]) -> ValueError:
    if NAME in changes:
        what = f"holds results of the function {maker.parts[NAME]!r}, not of {parts[NAME]!r}"
    else:
        more = f" and {len(changes) - _MOST_NAMED} more" if len(changes) > _MOST_NAMED else ""
        named = ", ".join(changes[:_MOST_NAMED])
        what = f"holds results that {parts[NAME]!r} made before this changed: {named}{more}"
    return ValueError(
        f'the journal {path!r} {what}. Pass if_changed="keep" to go on with those results, or '
        'if_changed="redo" to make them again, which keeps the old ones in the file'
    )
