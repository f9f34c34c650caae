"""Which POSTs are safe to send again, and how often if they may have been paid for."""

import json
import re
from contextlib import suppress

from ._clients.exchange import Exchange
from ._identity import INFERENCE_PATHS

PAID_SENDS = 3
BOTOCORES_HEADER = "amz-sdk-invocation-id"

_INFERENCE = re.compile(
    f"({'|'.join(INFERENCE_PATHS)}|:generateContent|:streamGenerateContent|:embedContent)$"
    r"|/model/.+/(invoke|converse)[\w-]*$"
)
_TOOLS_THAT_THE_CALLER_RUNS = ("function", "custom")


def is_safe_post(exchange: Exchange, model: str | None) -> bool:
    """It has a key by which the server knows a repeat, or it only asks a model for an answer."""
    if "idempotency-key" in map(str.lower, exchange.request.headers):
        return True
    if model is None or not _INFERENCE.search(exchange.path):
        return False
    return not exchange.path.endswith("/responses") or _changes_nothing(exchange.body())


def paid_sends(exchange: Exchange) -> int:
    """How often the queue may send a safe POST that gets no answer. botocore resends that itself."""
    return 1 if BOTOCORES_HEADER in exchange.request.headers else PAID_SENDS


def _changes_nothing(body: bytes) -> bool:
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        call = json.loads(body)
        tools = call.get("tools") or ()
        return not call.get("conversation") and all(it["type"] in _TOOLS_THAT_THE_CALLER_RUNS for it in tools)
    return False
