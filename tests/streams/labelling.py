"""A stand-in for the API that docs/examples/label_frame.py calls, and a way to start that program."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager

from servers import serve

from tests.support.scripts import ROOT

EXAMPLE = ROOT / "docs" / "examples" / "label_frame.py"
MOODS = ("positive", "negative", "mixed")


def mood_of(number):
    """None for a row that the API rejects."""
    return None if number % 50 == 7 else MOODS[number % 3]


class Api:
    def __init__(self, rows):
        self.rows = rows
        self.billed = []
        self.is_halfway = threading.Event()
        self.is_open = threading.Event()  # Until then the second half waits, so a kill is never too late.
        self.environment = {**os.environ, "PYTHONPATH": str(ROOT), "OPENAI_API_KEY": "none"}

    def __call__(self, _, body):
        number = int(json.loads(body)["messages"][0]["content"].split()[-1])
        if number >= self.rows // 2:
            self.is_halfway.set()
            self.is_open.wait(60)
        if mood_of(number) is None:
            return _reply(400, error={"message": "This text is too long"})
        self.billed.append(number)
        message = {"role": "assistant", "content": json.dumps({"mood": mood_of(number)})}
        return _reply(200, choices=[{"index": 0, "finish_reason": "stop", "message": message}])

    def moods(self):
        return [mood_of(number) or "" for number in range(self.rows)]


def _reply(status, **body):
    return status, json.dumps(body).encode(), {"Content-Type": "application/json"}


@contextmanager
def reviews_and_api(folder, rows):
    (folder / "reviews.csv").write_text("id,text\n" + "".join(f"{n},Review {n}\n" for n in range(rows)))
    api = Api(rows)
    with serve(api) as url:
        api.environment["OPENAI_BASE_URL"] = url
        try:
            yield api
        finally:
            api.is_open.set()


def start_example(folder, api):
    return subprocess.Popen([sys.executable, EXAMPLE, "reviews.csv"], cwd=folder, env=api.environment)
