"""Running the code blocks of the manual."""

import json
import os
import re
from contextlib import contextmanager
from unittest.mock import patch

from servers import serve

from tests.support.llm import MockLlm


def code_of(page):
    return "\n\n".join(re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE))


@contextmanager
def with_live_api(code, llm=None):
    """The code, aimed at a server that answers every request. An openai client finds it by default."""
    llm = llm or MockLlm()

    def answer(path, body):
        if path.endswith("/chat/completions"):
            return llm.answer(path, body)
        return 200, json.dumps({"id": 1}).encode(), {"Content-Type": "application/json"}

    with serve(answer) as api, patch.dict(os.environ, OPENAI_BASE_URL=api, OPENAI_API_KEY="test"):
        yield code.replace("http://localhost:8000", api)
