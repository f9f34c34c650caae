"""Label each row of a DataFrame with a language model. Copy this file, and change `Label` and `PROMPT`.

    export OPENAI_API_KEY=...
    python label_frame.py reviews.csv

If it is stopped or killed, run it again: the answers that it has paid for are in labels.db, and only the
other rows are sent. If the prompt, the model or `Label` has changed since, it stops and says which.
"""

import sys
from typing import Literal

import openai
import pandas
import pydantic

from taskqueue import http_queue

MODEL = "gpt-4.1-mini"
PROMPT = "What is the mood of this review?\n\n{text}"

client = openai.OpenAI()


class Label(pydantic.BaseModel):
    mood: Literal["positive", "negative", "mixed"]


def label(text):
    messages = [{"role": "user", "content": PROMPT.format(text=text)}]
    reply = client.chat.completions.parse(model=MODEL, messages=messages, response_format=Label)
    return reply.choices[0].message.parsed


def add_moods(frame):
    moods, errors = [], []
    with http_queue(name="labels") as queue:
        queue.attach(client.base_url.host)
        # The items are the texts. Whole rows would all be new items once they had the new columns.
        for _, task in queue.stream(label, frame["text"], journal="labels.db", ordered=True, progress=True):
            error = task.exception()
            answer = None if error else task.result()  # It is also None if the model declined.
            moods.append(answer and answer.mood)
            errors.append(error and str(error))
    frame["mood"] = moods
    frame["error"] = errors


if __name__ == "__main__":
    reviews = pandas.read_csv(sys.argv[1])
    add_moods(reviews)
    reviews.to_csv(sys.argv[1], index=False)
    print(f"{reviews['mood'].count():,} of {len(reviews):,} rows are labelled.")
