"""What a model's reply says that it has cost, in the units of `stats().spent`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from .._scheduling.job import Attempt
from .._scheduling.ledger import Ledger
from ._answers import ModelReply
from ._json import Document, dicts_in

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
# Where a model's name does not say who sells it, as behind a gateway, the shape of the path may.
_PROVIDERS = {"/model/": "aws", "/v1/messages": "anthropic", "/models/": "google", "/": "openai"}


class Tokens(NamedTuple):
    input: float  # With those of the cache.
    output: float
    cache_read: float
    cache_write: float
    usd: float | None


def tokens_in(reply: ModelReply) -> Tokens | None:
    fields = _numbers_in(reply)
    found = {figure: fields[it] for figure, names in _NAMES.items() for it in reversed(names) if it in fields}
    written = found.get("written to cache", 0)
    read = found.get("read from cache", 0)
    output = found.get("output", 0)
    total = found.get("total", 0)
    if "input" in found:
        # A gateway's `prompt_tokens` includes the cache, although it also passes on Anthropic's own figures.
        input_ = found["input"] + (0 if "prompt_tokens" in fields else written + read)
    elif "total" in found:
        input_ = max(0, total - output)
    else:
        return None
    output = max(output, total - input_)  # A total may include thoughts, which are paid for as output.
    return Tokens(input_, output, read or found.get("cached part of input", 0), written, found.get("usd"))


def _numbers_in(reply: ModelReply) -> dict[str, float]:
    """A stream states running totals, so of each name the last counts."""
    stated = {name: float(text) for name, text in reply.headers.items() if text.isdecimal()}
    for document in reply.documents:
        for part in _parts_of(document):
            stated |= {name: it for name, it in part.items() if type(it) in (int, float)}
    return {name: it for name, it in stated.items() if 0 <= it < _IMPLAUSIBLE}


def _parts_of(document: Document) -> Iterator[Document]:
    if "prompt_eval_count" in document or "eval_count" in document:
        # Ollama leaves out an input that it had cached.
        yield {
            "prompt_eval_count": document.get("prompt_eval_count", 0),
            "eval_count": document.get("eval_count"),
        }
    for outer in (document, *_dicts_at(document, _ENVELOPES)):
        for usage in _dicts_at(outer, _PLACES):
            yield from (usage, *_dicts_at(usage, _DETAILS))


def _dicts_at(document: Document, names: tuple[str, ...]) -> list[Document]:
    return dicts_in(list(map(document.get, names)))


def usage_of(tokens: Tokens, model: str | None, host: str | None, path: str) -> dict[str, float]:
    usage = {
        "input_tokens": tokens.input,
        "output_tokens": tokens.output,
        "tokens": tokens.input + tokens.output,
    }
    usd = _price_of(tokens, model, host, path) if tokens.usd is None else tokens.usd
    return usage if usd is None else usage | {"usd": usd}


@lru_cache(maxsize=256)
def _provider_of(model: str | None, host: str | None, by_path: str) -> str | None:
    if model is None or find_spec("genai_prices") is None:
        return None
    import genai_prices

    hints: list[dict[str, Any]] = [{"provider_api_url": f"https://{host}/"}, {}, {"provider_id": by_path}]
    for hint in hints:
        with suppress(LookupError):
            return str(genai_prices.calc_price(genai_prices.Usage(), model, **hint).provider.id)
    return None


def _price_of(tokens: Tokens, model: Any, host: str | None, path: str) -> float | None:
    by_path = next(name for part, name in _PROVIDERS.items() if part in f"/{path}")
    if (provider := _provider_of(model, host, by_path)) is None:
        return None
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
            ledger.note_uncounted_call(task)
