"""The program that wrote `journal_v2.db` and its log, with the release that had format 2. It was then killed.

Never change its function, and never make those files again.
"""

import os
import sys
from dataclasses import dataclass

from taskqueue import TaskQueue

PROMPT = "Label"
SETTINGS = {"temperature": 0, "calls": 0, "openai_key": "sk-aaaaaaaaaaaaaaaaaaaaaa"}
TABLE = list(range(50_000))
errors = []


@dataclass
class Label:
    text: str


def label(number):
    SETTINGS["calls"] += 1
    errors.append(os.environ.get("PATH"))
    return Label(f"{PROMPT} {TABLE[number]} {len(SETTINGS)}")


if __name__ == "__main__":
    for number, _ in TaskQueue(1).stream(label, range(10), journal=sys.argv[1], ordered=True):
        if number == 9:
            os.kill(os.getpid(), 9)
