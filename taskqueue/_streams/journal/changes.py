"""Comparing a function's recipe with those that made a journal's results.

A run may alter data that its function names, such as a counter. The state in which it leaves such a part is
stored as a *mark*, which is a digest of the part's name and state, and finding that state again is no change.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from .recipe import FILE, NAME, VERSION, Recipe

IfChanged = Literal["stop", "keep", "redo"]
_MOST_NAMED = 5
_MOST_LEFT = 5000
_INSIDE = (".", "[", " column ")


@dataclass
class Maker:
    """One version of the function, as the file has it.

    Attributes:
        parts: Its recipe, as that was before any run had altered it. Format 1 kept only the name.
        left: A mark for each state in which one of its runs has left a part. Such a state is no change.
        ignored: The names of the parts that are not compared: the files that its runs have written.
        is_old: An earlier format recorded it, which read less, and ignored all that a run had altered.
        unchecked: What the old maker that it has just replaced had not recorded. This is not stored.
    """

    number: int
    parts: Mapping[str, str]
    left: list[str] = field(default_factory=list)
    ignored: set[str] = field(default_factory=set)
    is_old: bool = False
    has_results: bool = False
    unchecked: list[str] = field(default_factory=list)

    def changes(self, recipe: Recipe) -> list[str]:
        left = set(self.left)
        return [
            name
            for name in differences(self.parts, recipe.parts)
            if self._can_compare(name, recipe) and mark_of(name, recipe.parts) not in left
        ]

    def _can_compare(self, name: str, recipe: Recipe) -> bool:
        is_in_both = name in self.parts and name in recipe.parts
        if self.is_old:
            return self._is_read_as_before(name, recipe, is_in_both)
        if name.startswith(FILE):  # One that has come or gone is a run's output.
            return is_in_both and name not in self.ignored
        if name == NAME:
            return VERSION not in recipe.parts
        return name in self.parts or " column " not in name  # A new column is how results are written back.

    def _is_read_as_before(self, name: str, recipe: Recipe, is_in_both: bool) -> bool:
        """Whether an earlier format would have given this part the digest that the present one does."""
        if name in self.ignored or name in recipe.read_anew:
            return False
        if name.startswith(tuple(other + mark for other in self.ignored for mark in _INSIDE)):
            return False
        if is_in_both and set(self.parts[name].split("+")) < set(recipe.parts[name].split("+")):
            return False  # Namesakes share a part, and one more of them is read now.
        # An entry that has come or gone is a change if its dict was read then as it is now.
        table = name.rpartition("[")[0] if name.endswith("]") else ""
        return is_in_both or (table in self.parts and table in recipe.parts and table not in recipe.read_anew)

    def succeeded_by(self, recipe: Recipe, number: int) -> "Maker":
        """The maker of a changed function. In a notebook, that starts from what earlier runs have left."""
        if self.is_old:
            unchecked = [name for name in recipe.parts if not self._can_compare(name, recipe)]
            if len(self.parts) == 1:  # Format 1 had only the name.
                unchecked.append("its settings")
            return Maker(number, recipe.parts, unchecked=unchecked)
        left = set(self.left)
        altered = {it for it in differences(self.parts, recipe.parts) if mark_of(it, recipe.parts) in left}
        parts = {name: it for name, it in recipe.parts.items() if name not in altered}
        parts |= {name: it for name, it in self.parts.items() if name in altered}
        return replace(self, number=number, parts=parts)

    def note_left(self, marks: Iterable[str]) -> None:
        self.left = list(dict.fromkeys([*self.left, *marks]))[-_MOST_LEFT:]


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]


def mark_of(name: str, parts: Mapping[str, str]) -> str:
    """The name is hidden too, as a run may use the user's data for the keys of a dict."""
    return hashlib.blake2s(ascii((name, parts.get(name))).encode(), digest_size=8).hexdigest()


def choose_maker(path: str, makers: list[Maker], recipe: Recipe, if_changed: IfChanged) -> Maker:
    """`makers` has at least one, and the last to be used first. A new maker has the number 0."""
    # Going back to an earlier prompt and adding a `print` must not adopt the results of a later prompt.
    with_results = [it for it in makers if it.has_results]
    nearest = min(with_results or makers, key=lambda it: len(it.changes(recipe)))
    changes = nearest.changes(recipe)
    if not changes and not nearest.is_old:
        return nearest
    if changes and with_results and if_changed == "stop":
        raise _stop_error(path, nearest, recipe, changes)
    is_adopted = not changes or if_changed == "keep"
    return nearest.succeeded_by(recipe, nearest.number if is_adopted else 0)


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _stop_error(path: str, maker: Maker, recipe: Recipe, changes: list[str]) -> ValueError:
    function = recipe.parts[NAME]
    if NAME in changes:
        what = f"holds results of the function {maker.parts[NAME]!r}, not of {function!r}"
    else:
        named = listed([VERSION] if VERSION in changes else changes)
        what = f"holds results that {function!r} made before this changed: {named}"
    return ValueError(
        f'the journal {path!r} {what}. Pass if_changed="keep" to go on with those results, or '
        'if_changed="redo" to make them again, which keeps the old ones in the file'
    )
