"""The manual's example in a real notebook kernel."""

import os
import signal
from importlib.util import find_spec

import pytest

from tests.streams.labelling import EXAMPLE, reviews_and_api, start_example
from tests.streams.programs import PROGRAMS, RUN

for package in ("openai", "pandas"):
    pytest.importorskip(package)
if find_spec("ipykernel") is None:  # Importing it would make every progress bar take this for a notebook.
    pytest.skip("needs ipykernel", allow_module_level=True)
manager = pytest.importorskip("jupyter_client.manager")
pytestmark = pytest.mark.slow

ROWS = int(os.environ.get("LABELLED_ROWS", 200))
DEFINITIONS = EXAMPLE.read_text().partition("if __name__")[0] + "reviews = pandas.read_csv('reviews.csv')"
LABEL = "add_moods(reviews)"
RAISING_LOOP = """
queue = http_queue()
queue.attach(client.base_url.host)
stream = queue.stream(label, reviews["text"], journal="labels.db")
for count, (text, task) in enumerate(stream):
    assert count < 20, "a slip in the loop"
"""
EDITS = [
    ("mood of this", "tone of this", "PROMPT"),
    ('"role": "user"', '"role": "system"', "the code of label"),
    ('"mixed"]', '"mixed", "none"]', "the class Label"),
]


class Notebook:
    def __init__(self, folder, api):
        environment = {**api.environment, "IPYTHONDIR": str(folder / "ipython")}
        self.kernel, self.client = manager.start_new_kernel(cwd=folder, env=environment)

    def run(self, cell):
        """Returns the message of the error, if there is one."""
        reply = self.client.execute(cell, reply=True, timeout=100, stop_on_error=False)
        return reply["content"].get("evalue")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.kernel.shutdown_kernel(now=True)


def test_a_notebook_is_killed_resumed_and_edited(tmp_path):
    with reviews_and_api(tmp_path, ROWS) as api:
        with Notebook(tmp_path, api) as notebook:
            assert notebook.run(DEFINITIONS) is None
            notebook.client.execute(LABEL)
            assert api.is_halfway.wait(100)
            notebook.kernel.signal_kernel(signal.SIGKILL)
        api.is_open.set()

        with Notebook(tmp_path, api) as notebook:
            assert notebook.run(DEFINITIONS) is None
            assert notebook.run(RAISING_LOOP) == "a slip in the loop"
            assert notebook.run(RAISING_LOOP) == "a slip in the loop"
            assert notebook.run(LABEL) is None
            assert notebook.run(f"assert list(reviews['mood'].fillna('')) == {api.moods()}") is None
            paid = len(api.billed)
            assert paid < ROWS + 100

            assert notebook.run(LABEL) is None
            for old, new, named in EDITS:
                assert notebook.run(DEFINITIONS.replace(old, new)) is None
                assert f"this changed: {named}." in notebook.run(LABEL)
            assert (
                notebook.run("%time 1\n" + DEFINITIONS.replace("    reply =", "    # Ask.\n    reply ="))
                is None
            )
            assert notebook.run(LABEL) is None

        # The script is the same program.
        with start_example(tmp_path, api) as script:
            assert script.wait() == 0
        assert len(api.billed) == paid


def test_each_program_of_the_table_runs_again_unchanged(tmp_path):
    with reviews_and_api(tmp_path, 0) as api, Notebook(tmp_path, api) as notebook:
        for number, program in enumerate(PROGRAMS.values()):
            (folder := tmp_path / str(number)).mkdir()
            assert notebook.run(f"%reset -f\n%cd {folder}\n__file__ = '{folder}/job.py'") is None
            assert notebook.run(program.text + RUN) is None
            assert notebook.run("assert (run('a'), run('ab')) == (1, 1)") is None
            assert notebook.run(program.text + RUN) is None
            assert notebook.run("assert run('ab') == 0") is None
