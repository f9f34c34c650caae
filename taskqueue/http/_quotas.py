"""The limits that a reply's headers state, in every dialect."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

from .._servers.outcome import Quota
from ._times import number, plausible, seconds_until

# In the name of every header that states a limit, so most replies need no closer look.
TELLTALE = "limit"

_MOST_QUOTAS = 16
_LONGEST_NAME = 64
_DEFAULT_NAME = "requests"

# One header for each field. What is left of its name tells one quota from another.
_FIELD_HEADER = re.compile(
    r"(?:x-|anthropic-)?rate-?limit-(?:([\w-]+?)-)??(limit|remaining|reset-after|reset)(?:-([\w-]+))?"
)
_NAMING_HEADERS = ("x-ratelimit-resource", "x-ratelimit-bucket")  # GitHub, Discord
_WINDOW_WORDS = {"second": 1.0, "minute": 60.0, "hour": 3600.0, "day": 86400.0}  # Kong
_USED_OF_SIZE_HEADER = "x-shopify-shop-api-call-limit"

# What the parameters of the IETF's `RateLimit` header mean, in drafts 7, 8 to 11, and 12.
_REMAINING_PARAMETERS = ("remaining", "r", "a")
_RESET_PARAMETERS = ("reset", "t", "w")
_LIST_ITEM = re.compile(r'(?:"[^"]*"|[^,"])+')
_ITEM_PART = re.compile(r'(?:"[^"]*"|[^;"])+')


def stated_quotas(headers: Mapping[str, str]) -> tuple[Quota, ...]:
    """Header names are in lower case."""
    found: dict[str, Quota] = {}
    for quota in (*_ietf_quotas(headers), *_field_quotas(headers), *_used_of_size(headers)):
        found.setdefault(quota.name, quota)  # Some servers state one limit in two dialects.
    return tuple(found.values())[:_MOST_QUOTAS]


def lone_reset(headers: Mapping[str, str]) -> float | None:
    """The seconds until a reset that is stated with no count of what remains."""
    fields = _fields_by_scope(headers).get("", {})
    return _reset(fields, headers) if number(fields.get("remaining", "")) is None else None


def _field_quotas(headers: Mapping[str, str]) -> Iterator[Quota]:
    for scope, fields in _fields_by_scope(headers).items():
        remaining = number(fields.get("remaining", ""))
        limit = number(fields.get("limit", ""))
        if remaining is None or limit == 0:
            continue
        reset = _reset(fields, headers)
        counted, _, last_word = scope.rpartition("-")
        if (window := _WINDOW_WORDS.get(last_word)) is None:
            counted = scope
            window = _stated_window(fields, limit, headers)
        elif (count := counted.rpartition("-")[2]).isdecimal():  # As in Mistral's `req-10-second`.
            counted = counted.removesuffix(count).removesuffix("-")
            window *= int(count) or 1
        # Those who name what they count (OpenAI, Anthropic, Groq) keep buckets.
        is_bucket = bool(counted) and window is None
        if is_bucket and not remaining and not reset:  # Empty and full at once is Azure's "unknown".
            continue
        resource = None if scope else next(filter(None, map(headers.get, _NAMING_HEADERS)), None)
        quota = _quota(
            scope or resource or _DEFAULT_NAME, remaining, limit, reset, window, is_bucket, counted
        )
        yield quota if resource is None else quota._replace(is_named=True)


def _fields_by_scope(headers: Mapping[str, str]) -> dict[str, dict[str, str]]:
    scopes: dict[str, dict[str, str]] = {}
    for name, text in headers.items():
        if TELLTALE in name and len(name) <= _LONGEST_NAME and (place := _scope_and_field(name)):
            scopes.setdefault(place[0], {}).setdefault(place[1], text)
    return scopes


@lru_cache(maxsize=256)
def _scope_and_field(header: str) -> tuple[str, str] | None:
    match = _FIELD_HEADER.fullmatch(header)
    return (match[1] or match[3] or "", match[2]) if match else None


def _reset(fields: Mapping[str, str], headers: Mapping[str, str]) -> float | None:
    after = seconds_until(fields.get("reset-after", ""), headers)
    return seconds_until(fields.get("reset", ""), headers) if after is None else after


def _stated_window(
    fields: Mapping[str, str], limit: float | None, headers: Mapping[str, str]
) -> float | None:
    """Envoy, Docker Hub and the early IETF drafts write it as `100;w=60`, beside a count or as a policy."""
    for text in (fields.get("limit", ""), headers.get("ratelimit-policy", ""), fields.get("remaining", "")):
        for count, parameters in _items(text) if "w=" in text else ():
            is_this_quota = number(count) == limit or text is fields.get("remaining")
            if is_this_quota and (window := _window(parameters)):
                return window
    return None


def _ietf_quotas(headers: Mapping[str, str]) -> Iterator[Quota]:
    if "ratelimit" not in headers:
        return
    items = _items(headers["ratelimit"])
    if not any(name for name, _ in items):  # Draft 7 spreads one quota over the list.
        items = [("", {key: text for _, parameters in items for key, text in parameters.items()})]
    policies = dict(_items(headers.get("ratelimit-policy", "")))
    for name, parameters in items:
        policy = policies.get(name or parameters.get("limit", ""), {})
        remaining = number(_first(parameters, _REMAINING_PARAMETERS))
        limit = number(parameters.get("limit") or policy.get("q", ""))
        counted = policy.get("qu", "")
        if remaining is not None and limit != 0 and counted != "concurrent-requests":
            reset = seconds_until(_first(parameters, _RESET_PARAMETERS), headers)
            yield _quota(name or _DEFAULT_NAME, remaining, limit, reset, _window(policy), False, counted)


def _used_of_size(headers: Mapping[str, str]) -> Iterator[Quota]:
    used, _, size = map(number, headers.get(_USED_OF_SIZE_HEADER, "").partition("/"))
    if used is not None and size:
        yield Quota(_DEFAULT_NAME, max(0.0, size - used), size, is_bucket=True)


def _quota(
    name: str,
    remaining: float,
    limit: float | None,
    reset: float | None,
    window: float | None,
    is_bucket: bool,
    counted: str,
) -> Quota:
    unit = (
        None if counted in ("", "req", "request", "requests") else counted[:_LONGEST_NAME].replace("-", "_")
    )
    if limit is not None and limit < remaining:
        limit = None
    return Quota(name[:_LONGEST_NAME], remaining, limit, reset, window, is_bucket, unit)


def _items(text: str) -> list[tuple[str, dict[str, str]]]:
    """A list such as `"a";q=5, "b";q=9`, as names and parameters.

    It is more forgiving than a parser of structured fields: Hugging Face gives an item two names.
    """
    items = []
    for item in _LIST_ITEM.findall(text)[:_MOST_QUOTAS]:
        name = ""
        parameters = {}
        for part in map(str.strip, _ITEM_PART.findall(item)):
            key, equals, value = part.partition("=")
            if equals and not key.startswith('"'):
                parameters[key.strip().lower()] = value.strip('" ')
            elif part:
                name = part.strip('"')
        items.append((name, parameters))
    return items


def _first(parameters: Mapping[str, str], keys: tuple[str, ...]) -> str:
    return next((parameters[key] for key in keys if key in parameters), "")


def _window(parameters: Mapping[str, str]) -> float | None:
    return plausible(number(parameters.get("w", "")) or 0.0) or None
