import asyncio

import pytest


async def as_async(items):
    for item in items:
        yield item


@pytest.fixture(params=["stream", "stream_async", "stream_async of an async source"])
def consume(request):
    """Calls `each(item, task)` for what a stream yields, leaving the loop if that returns true."""

    def consume(queue, fn, items, each, **how):
        async def main():
            source = as_async(items) if "source" in request.param else items
            async for item, task in queue.stream_async(fn, source, **how):
                if each(item, task):
                    break

        if request.param != "stream":
            return asyncio.run(main())
        for item, task in queue.stream(fn, items, **how):
            if each(item, task):
                break

    return consume
