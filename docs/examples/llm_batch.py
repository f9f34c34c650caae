"""Label every row of a CSV file with a language model. Copy this file, and change `MODEL` and `PROMPT`.

    export OPENAI_API_KEY=...
    python llm_batch.py reviews.csv labels.jsonl

It finds the API's limits by itself and waits out an outage. If it is stopped or killed, run it again: the
answers that it has paid for are in labels.jsonl.db, and only the other rows are sent. If the model
or the prompt has changed since, it stops and says so.
"""

import csv
import json
import logging
import sys

import openai

from taskqueue import GaveUp, http_queue

MODEL = "gpt-4.1-mini"
PROMPT = "Is this review positive, negative or mixed? Answer with one word.\n\n{text}"  # {text} is a column.


def read_rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        yield from enumerate(csv.DictReader(file), start=1)


def label_all(source, target):
    """Writes a line for each row that gets a label. Returns the errors of the others, by row number."""
    errors = {}
    total = sum(1 for _ in read_rows(source))
    # Every run yields the stored answers too, so the output is written afresh.
    with http_queue(name="labels") as queue, open(target, "w", encoding="utf-8") as output:
        client = queue.attach(openai.OpenAI())

        def label(numbered_row):
            messages = [{"role": "user", "content": PROMPT.format_map(numbered_row[1])}]
            reply = client.chat.completions.create(model=MODEL, messages=messages)
            return reply.choices[0].message.content.strip()  # Plain data, which a journal can keep.

        for (number, row), task in queue.stream(
            label,
            read_rows(source),
            journal=f"{target}.db",
            id=lambda numbered_row: numbered_row[1],  # So that rows may be added or moved between runs.
            progress=True,
            total=total,
        ):
            if error := task.exception():
                errors[number] = error
            else:
                print(json.dumps({**row, "label": task.result()}, ensure_ascii=False), file=output)
    print(f"{total - len(errors):,} of {total:,} rows are labelled in {target}.")
    return errors


def main(source, target):
    logging.basicConfig(format="%(levelname)s %(message)s")
    try:
        errors = label_all(source, target)
    except GaveUp as error:
        sys.exit(f"{error}\nRun this again to go on from here.")
    for number, error in sorted(errors.items())[:20]:
        print(f"Row {number} failed: {type(error).__name__}: {error}")
    if errors:
        sys.exit(f"{len(errors):,} failed. Run this again to try only those.")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: python llm_batch.py ROWS.csv LABELS.jsonl")
    main(*sys.argv[1:])
