"""The openai and anthropic clients, attached and told nothing, over two models with per-minute buckets.

One model is bound by requests and the other by tokens. Half the replies are streamed. Speed is the least
time that the buckets allow, over ours. It takes about two minutes for each client.
"""

import asyncio
import random
import time

import anthropic
import openai

from taskqueue import http_queue
from tests.support.llm import MockLlm, ask, ask_async, client_of, tokens_of

LIMITS = {"small": (200, 1_000_000), "large": (1000, 100_000)}  # Requests and tokens a minute.
MINUTES = 2
LATENCY = 0.5


def batch():
    """As much as each model's full bucket and so many minutes allow, shuffled."""
    draw, calls = random.Random(0), []
    for model, (requests, tokens) in LIMITS.items():
        requests_left, tokens_left = requests * (1 + MINUTES), tokens * (1 + MINUTES)
        while requests_left > 0 and tokens_left > 0:
            call = {
                "model": model,
                "text": "x" * draw.randint(200, 2000),
                "max_tokens": draw.choice([100, 500]),
            }
            calls.append(call | {"stream": draw.random() < 0.5})
            requests_left, tokens_left = (
                requests_left - 1,
                tokens_left - tokens_of(call["text"], call["max_tokens"]),
            )
    draw.shuffle(calls)
    return calls


def on_threads(sdk, url, calls):
    with http_queue() as queue, queue.attach(client_of(sdk, url)) as llm:
        return sum(
            task.result() == call["text"] for call, task in queue.stream(lambda it: ask(llm, **it), calls)
        )


def on_a_loop(sdk, url, calls):
    async def run():
        async with http_queue() as queue, queue.attach(client_of(sdk, url, asynchronous=True)) as llm:
            results = queue.stream_async(lambda it: ask_async(llm, **it), calls)
            return sum([task.result() == call["text"] async for call, task in results])

    return asyncio.run(run())


def measure(sdk, run):
    calls = batch()
    with MockLlm(LIMITS, latency=LATENCY).serving() as api:
        began = time.monotonic()
        right = run(sdk, api.url, calls)
        speed = (60 * MINUTES + LATENCY) / (time.monotonic() - began)
    print(
        f"{sdk.__name__:<10}{run.__name__.replace('_', ' '):<11} {right} of {len(calls)} right, "
        f"speed {speed:.1%} (target 95%), refused {api.counts['refused'] / api.counts['calls']:.2%} (0.5%)",
        flush=True,
    )


def main():
    for sdk in (openai, anthropic):
        for run in (on_threads, on_a_loop):
            measure(sdk, run)
