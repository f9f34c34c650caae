"""Telling which client an object is, and tying it to a queue."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

from ._clients.exchange import Carrier
from ._request import Attachment, Queue

_FIELD = "_taskqueue_attachment"


def attach(queue: Queue, client: object, key: Callable[[Any], Hashable] | None) -> None:
    for candidate in (client, getattr(client, "_client", None)):  # An SDK's client holds the real one.
        if (step_in := _way_into(candidate)) is None:
            continue
        attachment: Attachment | None = vars(candidate).get(_FIELD)
        if attachment is None:
            step_in(attachment := Attachment(queue, key))
            vars(candidate)[_FIELD] = attachment
        elif attachment.queue is not queue:
            attachment.queue = queue
            attachment.key = key
        attachment.paid_retries = getattr(client, "max_retries", attachment.paid_retries)
        return
    what = f"the class {client.__name__}" if isinstance(client, type) else f"a {type(client).__name__}"
    raise TypeError(
        "attach() takes an httpx or httpx2 Client or AsyncClient, a requests Session, an aiohttp "
        f"ClientSession, or an openai or anthropic client, not {what}. For another SDK, attach the client "
        "or session that it uses"
    )


def _way_into(client: object) -> Callable[[Carrier], None] | None:
    for package in ("httpx", "httpx2"):
        if _is_a(client, package, "Client") or _is_a(client, package, "AsyncClient"):
            from ._clients import httpx

            return lambda carrier: httpx.attach(client, carrier, sys.modules[package])
    if _is_a(client, "requests", "Session"):
        from ._clients import requests

        return lambda carrier: requests.attach(client, carrier)
    if _is_a(client, "aiohttp", "ClientSession"):
        from ._clients import aiohttp

        return lambda carrier: aiohttp.attach(client, carrier)
    return None


def _is_a(client: object, package: str, name: str) -> bool:
    return isinstance(client, getattr(sys.modules.get(package), name, ()))
