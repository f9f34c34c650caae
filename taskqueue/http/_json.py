"""Reading JSON that may have any shape, or be no JSON at all. What is not as expected is read as empty."""

import json
from typing import Any

Document = dict[str, Any]


def parsed(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def as_dict(value: object) -> Document:
    return value if isinstance(value, dict) else {}


def dicts_in(value: object) -> list[Document]:
    return [it for it in value if isinstance(it, dict)] if isinstance(value, list) else []
