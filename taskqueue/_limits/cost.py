"""Costs as users give them, and whether they suit a set of limits."""

from collections.abc import Mapping

from .._support import checks
from .interface import Cost, Limit

STATED_BY_MODELS = ("input_tokens", "output_tokens", "tokens", "usd")


def parse_cost(given: object) -> Cost:
    if isinstance(given, Mapping):
        # An estimate from the length of a text is 0 for an empty one. The task still costs one start.
        units = {
            checks.text("a unit of cost", unit): checks.amount(f"cost[{unit!r}]", amount, zero=True)
            for unit, amount in given.items()
        }
        return {None: 1, **units}  # type: ignore[dict-item]
    return {None: checks.amount("cost", given)}


def parse_budget(given: object) -> dict[str, float]:
    if not isinstance(given, Mapping) or not given:
        raise TypeError(f'budget must give an amount for each unit, such as {{"usd": 20}}, not {given!r}')
    return {_unit_of_budget(u): checks.amount(f"budget[{u!r}]", n) for u, n in given.items()}


def _unit_of_budget(given: object) -> str:
    """The units that the queue counts by itself may be written in any case, as "USD" often is."""
    unit = checks.text("a unit of budget", given)
    return unit.lower() if unit.lower() in ("calls", *STATED_BY_MODELS) else unit


def check_fit(cost: Cost, limits: tuple[Limit, ...]) -> None:
    for limit in limits:
        if limit.unit not in cost:
            raise ValueError(
                f"cost must say how many {limit.unit!r} the task uses, as a limit counts them: "
                f"add it through queue.options(cost={{{limit.unit!r}: ...}})"
            )
        if cost[limit.unit] > limit.largest_cost:
            raise ValueError(
                f"cost must be at most {limit.largest_cost} to ever fit {limit!r}, not {cost[limit.unit]:g}"
            )


def check_units(cost: Cost, limits: tuple[Limit, ...]) -> None:
    for unit in cost:
        if unit is not None and all(limit.unit != unit for limit in limits):
            named = sorted({limit.unit for limit in limits if limit.unit})
            raise ValueError(f"cost must use the units of this queue's limits, {named}, not {unit!r}")
