"""Runs llm_batch.py against a stand-in for the API, kills it halfway, and runs it again."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from servers import Bucket, serve

BAD_ROW = 7


class Model:
    """Answers as OpenAI's chat API does, up to a limit that it does not state."""

    def __init__(self, halfway):
        self.limit, self.billed = Bucket(rate=60, burst=10), []
        self.is_halfway, self._halfway = threading.Event(), halfway

    def __call__(self, _, body):
        prompt = json.loads(body)["messages"][0]["content"]
        if not self.limit.take():
            return self._reply(429, error={"message": "Rate limit reached", "code": "rate_limit_exceeded"})
        if prompt.endswith(f" {BAD_ROW}"):
            return self._reply(400, error={"message": "This text is too long"})
        self.billed.append(prompt)
        if len(self.billed) >= self._halfway:
            self.is_halfway.set()
        time.sleep(0.05)
        return self._reply(
            200, choices=[{"index": 0, "message": {"role": "assistant", "content": "positive"}}]
        )

    def _reply(self, status, **body):
        return status, json.dumps(body).encode(), {"Content-Type": "application/json"}


def main(rows=600):
    model = Model(halfway=rows // 2)
    command = [sys.executable, str(Path(__file__).with_name("llm_batch.py")), "reviews.csv", "labels.jsonl"]
    with serve(model) as api, tempfile.TemporaryDirectory() as folder:
        Path(folder, "reviews.csv").write_text(
            "id,text\n" + "".join(f"{n},Review {n}\n" for n in range(1, rows + 1))
        )
        environment = {**os.environ, "OPENAI_BASE_URL": api, "OPENAI_API_KEY": "none"}
        print(
            f"llm_batch.py labels {rows} rows with the openai client. The API rejects row {BAD_ROW}.",
            flush=True,
        )
        with subprocess.Popen(command, cwd=folder, env=environment) as job:
            while not model.is_halfway.wait(0.1) and job.poll() is None:
                pass
            job.kill()
        print(f"\nkill -9, after {len(model.billed)} paid calls. The same command again:", flush=True)
        subprocess.run(command, cwd=folder, env=environment)
        labelled = [
            int(json.loads(line)["id"]) for line in Path(folder, "labels.jsonl").read_text().splitlines()
        ]
    twice = sum(count - 1 for count in Counter(model.billed).values())
    print(f"The output has {len(labelled)} lines, for {len(set(labelled))} rows. Paid for twice: {twice}.")
    return labelled, twice


if __name__ == "__main__":
    main()
