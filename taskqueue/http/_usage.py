"""What a model's reply says that it has cost, in the units of `stats().spent`."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from .._scheduling.job import Attempt
from .._scheduling.ledger import Ledger
from . import _answers

# For each figure, the names that services have for it. The first that a reply has counts.
_NAMES = {
    "input": (
        *("prompt_tokens", "input_tokens", "promptTokenCount", "inputTokens", "inputTokenCount"),
        *("prompt_eval_count", "x-amzn-bedrock-input-token-count"),
    ),
    "output": (
        *("completion_tokens", "output_tokens", "candidatesTokenCount", "outputTokens", "outputTokenCount"),
        *("eval_count", "x-amzn-bedrock-output-token-count"),
    ),
    "total": ("total_tokens", "totalTokenCount", "totalTokens"),
    # Anthropic and Bedrock count these two beside the input.
    "written to cache": ("cache_creation_input_tokens", "cacheWriteInputTokens", "cacheWriteInputTokenCount"),
    "read from cache": ("cache_read_input_tokens", "cacheReadInputTokens", "cacheReadInputTokenCount"),
    "cached part of input": ("cached_tokens", "cachedContentTokenCount"),
    "usd": ("cost",),
}
_PLACES = ("usage", "usageMetadata", "amazon-bedrock-invocationMetrics")
_DETAILS = ("prompt_tokens_details", "input_tokens_details", "tokens")
_ENVELOPES = ("message", "response", "delta", "x_groq", "meta")
_IMPLAUSIBLE = 1e12
_LONG_BODY = 100_000
_USAGE_FIELD = re.compile(rb'"(?:usage|usageMetadata)"\s*:\s*')
# Where a model's name does not say who sells it, as behind a gateway, the shape of the path may.
_PROVIDERS = {"/model/": "aws", "/v1/messages": "anthropic", "/models/": "google", "/": "openai"}


class Tokens(NamedTuple):
    input: float  # With those of the cache.
    output: float
    cache_read: float
    cache_write: float
    usd: float | None


def tokens_in(headers: Mapping[str, str], body: bytes) -> Tokens | None:
    """A stream states running totals, so of each figure the last counts."""
    stated: dict[str, Any] = {name: float(text) for name, text in headers.items() if text.isdecimal()}
    for document in _documents_with_usage(_answers.media_type_of(headers), body):
        for part in _parts_of(document):
            stated |= {name: it for name, it in part.items() if type(it) in (int, float)}
    fields = {name: it for name, it in stated.items() if 0 <= it < _IMPLAUSIBLE}
    found = {
        figure: next((fields[it] for it in names if it in fields), None) for figure, names in _NAMES.items()
    }
    if found["input"] is None and found["total"] is None:
        return None
    written = found["written to cache"] or 0
    read = found["read from cache"] or 0
    output = found["output"] or 0
    total = found["total"] or 0
    if found["input"] is None:
        input_ = max(0, total - output)
    else:
        # A gateway's `prompt_tokens` includes the cache, although it also passes on Anthropic's own figures.
        input_ = found["input"] + (0 if "prompt_tokens" in fields else written + read)
    # A total may include thoughts, which are paid for as output.
    return Tokens(
        input_, max(output, total - input_), read or found["cached part of input"] or 0, written, found["usd"]
    )


def _documents_with_usage(media_type: str, body: bytes) -> list[dict[str, Any]]:
    """Embeddings may be many megabytes long, and their usage is at the end."""
    if len(body) > _LONG_BODY and not _answers.is_stream(media_type):
        tail = body[-_LONG_BODY:]
        for match in list(_USAGE_FIELD.finditer(tail))[-1:]:
            with suppress(ValueError, RecursionError):
                return [{"usage": json.JSONDecoder().raw_decode(tail[match.end() :].decode())[0]}]
    return _answers.documents_in(media_type, body)


def _parts_of(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "prompt_eval_count" in document or "eval_count" in document:
        # Ollama leaves out an input that it had cached.
        yield {
            "prompt_eval_count": document.get("prompt_eval_count", 0),
            "eval_count": document.get("eval_count"),
        }
    for outer in (document, *_dicts_in(document, _ENVELOPES)):
        for usage in _dicts_in(outer, _PLACES):
            yield usage
            yield from _dicts_in(usage, _DETAILS)


def _dicts_in(document: dict[str, Any], names: tuple[str, ...]) -> list[dict[str, Any]]:
    return [document[name] for name in names if isinstance(document.get(name), dict)]


def usage_of(tokens: Tokens, model: str | None, host: str | None, path: str) -> dict[str, float]:
    usage = {
        "input_tokens": tokens.input,
        "output_tokens": tokens.output,
        "tokens": tokens.input + tokens.output,
    }
    usd = tokens.usd
    if usd is None and model is not None:
        by_path = next(name for part, name in _PROVIDERS.items() if part in f"/{path}")
        provider = _provider_of(model, host, by_path)
        usd = None if provider is None else _price_of(tokens, model, provider)
    return usage if usd is None else usage | {"usd": usd}


@lru_cache(maxsize=256)
def _provider_of(model: str, host: str | None, by_path: str) -> str | None:
    if find_spec("genai_prices") is None:
        return None
    import genai_prices

    hints: list[dict[str, Any]] = [{"provider_api_url": f"https://{host}/"}, {}, {"provider_id": by_path}]
    for hint in hints:
        with suppress(LookupError):
            return str(genai_prices.calc_price(genai_prices.Usage(), model, **hint).provider.id)
    return None


def _price_of(tokens: Tokens, model: str, provider: str) -> float | None:
    import genai_prices

    with suppress(LookupError, ValueError):  # Its figures may contradict each other.
        usage = genai_prices.Usage(
            input_tokens=int(tokens.input),
            output_tokens=int(tokens.output),
            cache_read_tokens=int(tokens.cache_read),
            cache_write_tokens=int(tokens.cache_write),
        )
        return float(genai_prices.calc_price(usage, model, provider_id=provider).total_price)
    return None


class Meter:
    """Enters the calls of one queue's models into its ledger. It is called under the queue's lock."""

    def __init__(self) -> None:
        self._sums: Counter[str] = Counter()
        self._calls = 0
        self._broken_before_any = 0

    def note_reply(
        self, now: float, ledger: Ledger, task: Attempt | None, usage: dict[str, float], model: str
    ) -> None:
        ledger.add_usage(task, usage)
        ledger.note_unstated(task, usage, model)
        if usage:
            self._sums.update(usage)
            self._calls += 1
            for _ in range(self._broken_before_any):
                self.note_break(now, ledger, None)
            self._broken_before_any = 0

    def note_break(self, now: float, ledger: Ledger, task: Attempt | None) -> None:
        """The call may have been paid for, and will never say how much. So it counts as an average one."""
        if self._calls:
            ledger.add_usage(task, {unit: total / self._calls for unit, total in self._sums.items()})
        else:
            self._broken_before_any += 1
