"""Embeds many texts with the openai client, in as few calls as the API allows.

The stand-in for the API has the real caps on inputs and tokens, and the job is not told of them.
"""

import base64
import json
import struct
import tempfile
from pathlib import Path

from openai import OpenAI
from servers import serve

from taskqueue import http_queue

MOST_INPUTS = 2048
MOST_TOKENS_OF_ONE = 8192
MOST_TOKENS = 300_000


def embed_all(texts, url, journal):
    """Gives the vector of each text that has one, and what that has cost."""
    client = OpenAI(base_url=url, api_key="none")

    def embed(batch):
        reply = client.embeddings.create(model="text-embedding-3-small", input=batch)
        return [item.embedding for item in reply.data]

    vectors = {}
    with client, http_queue(budget={"tokens": 50_000_000}) as queue:
        for text, task in queue.stream(embed, texts, batch=2048, journal=journal):
            if task.exception() is None:
                vectors[text] = task.result()
    return vectors, queue.stats().spent


class Embedder:
    """A word is a token, and a text's vector is its length."""

    def __init__(self):
        self.billed = []

    def __call__(self, _, body):
        texts = json.loads(body)["input"]
        tokens = [text.count(" ") + 1 for text in texts]
        if len(texts) > MOST_INPUTS or max(tokens) > MOST_TOKENS_OF_ONE or sum(tokens) > MOST_TOKENS:
            return self._reply(400, error={"message": "Too long", "type": "invalid_request_error"})
        self.billed += texts
        vectors = (base64.b64encode(struct.pack("f", len(text))).decode() for text in texts)
        data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        return self._reply(200, data=data, usage={"prompt_tokens": sum(tokens), "total_tokens": sum(tokens)})

    def _reply(self, status, **body):
        return status, json.dumps(body).encode(), {"Content-Type": "application/json"}


def main(count=20_000):
    texts = [f"Review number {number}" for number in range(count)]
    texts[7] = "word " * 9000
    with serve(Embedder()) as url, tempfile.TemporaryDirectory() as folder:
        journal = Path(folder, "vectors.db")
        vectors, spent = embed_all(texts, url, journal)
        print(
            f"{len(vectors):,} of {count:,} texts were embedded in {spent['calls']} calls. One is too long."
        )
        texts[100:100] = [f"New review {number}" for number in range(50)]
        vectors, again = embed_all(texts, url, journal)
        print(f"With 50 more in the middle, it pays for {again['tokens']:,} tokens, not {spent['tokens']:,}.")
    return len(vectors), again["tokens"]


if __name__ == "__main__":
    main()
