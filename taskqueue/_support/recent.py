from typing import TypeVar

MOST_REMEMBERED = 10_000

Key = TypeVar("Key")
Value = TypeVar("Value")


def remember(table: dict[Key, Value], key: Key, value: Value, most: int = MOST_REMEMBERED) -> None:
    """Keeps the latest entries of a table that could grow without end."""
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]
