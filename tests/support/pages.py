"""Running the code blocks of the manual."""

import json
import re
from contextlib import contextmanager

from servers import serve


def code_of(page):
    return "\n\n".join(re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE))


@contextmanager
def with_live_api(code):
    """The code, aimed at a server that answers every request."""
    with serve(lambda *_: (200, json.dumps({"id": 1}).encode(), {"Content-Type": "application/json"})) as api:
        yield code.replace("http://localhost:8000", api)
