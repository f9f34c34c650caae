"""Beside async-batch-llm, on one mock of a model that has a rate limit and then an outage.

Ours is told nothing. The peer runs with its defaults and the ten workers of its own first example, and also
tuned: told the limit, with a short cooldown and eight retries.
"""

import asyncio
import logging
import time

import openai
from async_batch_llm import (
    OpenAIModel,
    OpenAIStrategy,
    ProcessorConfig,
    RateLimitConfig,
    RetryConfig,
    process_prompts,
)

from taskqueue import http_queue
from tests.support.llm import MockLlm, ask_async

PROMPTS = [f"Prompt {number}" for number in range(1200)]
PER_SECOND = 30
OUTAGE = 15, 35
LONGEST = 240


class Troubled(MockLlm):
    def __init__(self):
        super().__init__({"small": (PER_SECOND, 10**9)}, period=1, latency=0.3)
        self.began = time.monotonic()

    def answer(self, path, body):
        if OUTAGE[0] < time.monotonic() - self.began < OUTAGE[1]:
            self.counts.update(["calls", "in the outage"])
            return 503, b'{"error": {"message": "Down"}}', {"Content-Type": "application/json"}
        return super().answer(path, body)


async def ours(url):
    async with openai.AsyncOpenAI(api_key="none", base_url=url) as client, http_queue() as queue:
        async for _, task in queue.stream_async(lambda prompt: ask_async(client, prompt), PROMPTS):
            task.exception()


def peer(**config):
    async def run(url):
        model = OpenAIModel.from_api_key("small", "none", base_url=url, api_surface="chat_completions")
        await process_prompts(OpenAIStrategy(model), PROMPTS, config=ProcessorConfig(**config))

    return run


async def measure(name, run):
    with Troubled().serving() as api:
        _, unfinished = await asyncio.wait([job := asyncio.ensure_future(run(api.url))], timeout=LONGEST)
        took = f"cut off at {LONGEST} s" if unfinished else f"{time.monotonic() - api.began:.0f} s"
        job.cancel() if unfinished else job.result()
    counts = api.counts
    print(
        f"{name}: {took}, {counts['served']} of {len(PROMPTS)} answered, {counts['refused']} refused, "
        f"{counts['in the outage']} sent in the outage",
        flush=True,
    )


async def measure_all():
    """They run side by side, each with a mock of its own, as they mostly wait."""
    tuned = {
        "concurrency": 50,
        "max_requests_per_minute": 60 * PER_SECOND,
        "rate_limit": RateLimitConfig(cooldown_seconds=1, slow_start_items=0),
        "retry": RetryConfig(max_attempts=9),
    }
    contenders = {
        "taskqueue": ours,
        "async-batch-llm": peer(concurrency=10),
        "async-batch-llm, tuned": peer(**tuned),
    }
    await asyncio.gather(*(measure(name, run) for name, run in contenders.items()))


def main():
    logging.disable()
    print(f"the best that the mock allows is about {len(PROMPTS) / PER_SECOND + OUTAGE[1] - OUTAGE[0]:.0f} s")
    asyncio.run(measure_all())
