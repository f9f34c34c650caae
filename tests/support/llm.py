"""A loopback mock of the openai and anthropic APIs, with their buckets, headers and errors."""

import json
import math
import threading
import time
from collections import Counter
from contextlib import contextmanager
from datetime import datetime, timezone

from servers import serve

CHARACTERS_A_TOKEN = 4


class Bucket:
    """Holds `size`, and refills from empty in `period` seconds."""

    def __init__(self, size, period):
        self.size, self.rate = size, size / period
        self.level, self._at = size, time.monotonic()

    def wait_for(self, amount):
        now = time.monotonic()
        self.level, self._at = min(self.size, self.level + (now - self._at) * self.rate), now
        return max(0.0, amount - self.level) / self.rate

    def full_in(self):
        return (self.size - self.level) / self.rate


class MockLlm:
    """Answers `/chat/completions` as OpenAI and `/v1/messages` as Anthropic. It echoes the last message.

    Attributes:
        limits: For each model that has any, its requests and its tokens for each `period`.
        credit: How many more calls are paid for.
        overloads: How many more streams are to break off with an overload event.
        counts: Of "calls", and among them of those "served", "refused" and "unpaid".
    """

    def __init__(self, limits=None, *, period=60, latency=0.0, credit=math.inf, overloads=0):
        self.limits, self.latency, self.credit, self.overloads = limits or {}, latency, credit, overloads
        self.counts = Counter()
        self.url = None
        self._lock = threading.Lock()
        self._buckets = {
            model: {"requests": Bucket(requests, period), "tokens": Bucket(tokens, period)}
            for model, (requests, tokens) in self.limits.items()
        }

    @contextmanager
    def serving(self):
        with serve(self.answer) as self.url:
            yield self

    def answer(self, path, body):
        call, api = json.loads(body), _Anthropic if path.endswith("/messages") else _OpenAI
        text = str(call["messages"][-1]["content"])
        cost = {"requests": 1, "tokens": tokens_of(text, call.get("max_tokens") or 0)}
        buckets = self._buckets.get(call["model"], {})
        with self._lock:
            wait = max((bucket.wait_for(cost[unit]) for unit, bucket in buckets.items()), default=0)
            fate = "unpaid" if self.credit <= 0 else "refused" if wait else "served"
            self.counts.update(["calls", fate])
            headers = {"Content-Type": "application/json"}
            for unit, bucket in buckets.items():
                bucket.level -= cost[unit] * (fate == "served")
                headers |= api.headers(unit, bucket)
            is_overloaded = fate == "served" and call.get("stream") and self.overloads > 0
            self.overloads -= bool(is_overloaded)
            self.credit -= fate == "served"
        if fate == "unpaid":
            return api.NO_CREDIT[0], json.dumps(api.NO_CREDIT[1]).encode(), headers
        if fate == "refused":
            return 429, json.dumps(api.REFUSAL).encode(), headers | {"retry-after": math.ceil(wait)}
        time.sleep(self.latency)
        if not call.get("stream"):
            return 200, json.dumps(api.reply(call["model"], text)).encode(), headers
        events = api.events(call["model"], text)
        events = [events[0], api.OVERLOAD] if is_overloaded else events
        lines = (f"event: {e.get('type')}\n" * ("type" in e) + f"data: {json.dumps(e)}\n\n" for e in events)
        return 200, "".join(lines).encode(), headers | {"Content-Type": "text/event-stream"}


def tokens_of(text, max_tokens):
    return len(text) // CHARACTERS_A_TOKEN + max_tokens


def _error(kind, message, **more):
    return {"error": {"type": kind, "message": message, **more}}


class _OpenAI:
    REFUSAL = _error("requests", "Rate limit reached", code="rate_limit_exceeded")
    NO_CREDIT = 429, _error("insufficient_quota", "You exceeded your quota", code="insufficient_quota")
    OVERLOAD = _error("server_error", "The server is overloaded", code="server_is_overloaded")

    @staticmethod
    def headers(unit, bucket):
        minutes, seconds = divmod(round(bucket.full_in(), 3), 60)
        reset = f"{minutes:.0f}m" * (minutes > 0) + f"{seconds:g}s"
        fields = {"limit": bucket.size, "remaining": int(bucket.level), "reset": reset}
        return {f"x-ratelimit-{name}-{unit}": value for name, value in fields.items()}

    @staticmethod
    def reply(model, text, part="message"):
        choice = {"index": 0, "finish_reason": "stop", part: {"role": "assistant", "content": text}}
        usage = {
            "prompt_tokens": tokens_of(text, 0),
            "completion_tokens": 1,
            "total_tokens": tokens_of(text, 1),
        }
        return {"id": "1", "object": "chat.completion", "model": model, "choices": [choice], "usage": usage}

    @classmethod
    def events(cls, model, text):
        return [cls.reply(model, piece, "delta") for piece in (text[:1], text[1:])]


class _Anthropic:
    REFUSAL = {"type": "error"} | _error("rate_limit_error", "Rate limit reached")
    NO_CREDIT = 400, {"type": "error"} | _error("invalid_request_error", "Your credit balance is too low")
    OVERLOAD = {"type": "error"} | _error("overloaded_error", "Overloaded")

    @staticmethod
    def headers(unit, bucket):
        full_at = datetime.fromtimestamp(math.ceil(time.time() + bucket.full_in()), timezone.utc)
        remaining = (
            int(bucket.level) if unit == "requests" else min(bucket.size, int(round(bucket.level, -3)))
        )
        fields = {"limit": bucket.size, "remaining": remaining, "reset": f"{full_at:%Y-%m-%dT%H:%M:%SZ}"}
        return {f"anthropic-ratelimit-{unit}-{name}": value for name, value in fields.items()}

    @staticmethod
    def reply(model, text):
        usage = {"input_tokens": tokens_of(text, 0), "output_tokens": 1}
        content = [{"type": "text", "text": text}] if text else []
        return {
            "id": "1",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": content,
            "stop_reason": "end_turn" if text else None,
            "usage": usage,
        }

    @classmethod
    def events(cls, model, text):
        return [
            {"type": "message_start", "message": cls.reply(model, "")},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_stop"},
        ]


def client_of(sdk, url, *, asynchronous=False, **options):
    """The real client of `sdk`, left at its defaults."""
    name = {"openai": "OpenAI", "anthropic": "Anthropic"}[sdk.__name__]
    return getattr(sdk, "Async" * asynchronous + name)(api_key="test", base_url=url, **options)


def create(client, text, *, model="small", max_tokens=10, **options):
    method = client.chat.completions.create if hasattr(client, "chat") else client.messages.create
    return method(model=model, max_tokens=max_tokens, messages=[{"role": "user", "content": text}], **options)


def text_in(part):
    """The text of a reply or of one event, from either API."""
    if hasattr(part, "choices"):
        choice = part.choices[0]
        return (getattr(choice, "delta", None) or choice.message).content
    block = part.content[0] if hasattr(part, "content") else getattr(part, "delta", None)
    return getattr(block, "text", "")


def ask(client, text, *, stream=False, **options):
    if not stream:
        return text_in(create(client, text, **options))
    with create(client, text, stream=True, **options) as events:
        return "".join(map(text_in, events))


async def ask_async(client, text, *, stream=False, **options):
    if not stream:
        return text_in(await create(client, text, **options))
    async with await create(client, text, stream=True, **options) as events:
        return "".join([text_in(event) async for event in events])
