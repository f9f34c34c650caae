"""Giving a dropped response's connection back to its client."""

import asyncio
from typing import Any

from .._support.log import logger
from .._support.objects import attribute
from ._reply import response_in, status_of

_closing: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.


def close_response(result: object) -> None:
    """Close the response that was returned or raised, if there is one."""
    response: Any = response_in(result)
    if status_of(response) is None or attribute(response, "is_closed") is True:
        return
    try:
        if attribute(response, "stream", "aclose"):  # An asynchronous httpx response refuses close().
            task = asyncio.get_running_loop().create_task(_close_async(response))
            _closing.add(task)
            task.add_done_callback(_closing.discard)
            return
        # urllib3's close() alone leaves the pool one connection short.
        for name in ("close", "release_conn"):
            if method := attribute(response, name):
                method()
    except Exception:
        logger.debug("Could not close a dropped response", exc_info=True)


async def _close_async(response: Any) -> None:
    try:
        await response.aclose()
    except Exception:
        logger.debug("Could not close a dropped response", exc_info=True)
