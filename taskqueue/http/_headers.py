"""What a response's headers say about the rate limit, and about how long to wait."""

import re
import time
from collections.abc import Mapping
from datetime import timezone

_PREFIXES = ("x-ratelimit-", "ratelimit-", "x-rate-limit-")
_EPOCH_SECONDS = 1e9  # September 2001 as a moment, 31 years as a delay.
_EPOCH_MILLISECONDS = 1e12


def stated_delay(headers: Mapping[str, str]) -> float | None:
    """The seconds asked for by `Retry-After` or its finer variants."""
    for name in ("retry-after-ms", "x-ms-retry-after-ms"):
        if (milliseconds := _number(headers.get(name, ""))) is not None:
            return milliseconds / 1000
    text = headers.get("retry-after", "")
    seconds = _number(text)
    return _until(_moment(text), headers) if seconds is None else seconds


def reset_delay(headers: Mapping[str, str]) -> float | None:
    """The seconds until the rate limit is renewed."""
    # With requests to spare, some other limit refused this one, and the reset may be an hour off.
    if remaining(headers):
        return None
    for prefix in _PREFIXES:
        text = headers.get(prefix + "reset", "")
        number = _number(text)
        if number is None:
            if (moment := _moment(text)) is not None:
                return _until(moment, headers)
        elif number < _EPOCH_SECONDS:
            return number
        else:
            return _until(number if number < _EPOCH_MILLISECONDS else number / 1000, headers)
    return None


def remaining(headers: Mapping[str, str]) -> float | None:
    """How many requests the rate limit still allows."""
    counts = (_number(headers.get(prefix + "remaining", "")) for prefix in _PREFIXES)
    return next((count for count in counts if count is not None), None)


def _number(text: str) -> float | None:
    # Stricter than float(), which takes "nan", "-1" and "1e999". Clients join a repeated header with commas.
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)(?:, ?[0-9.]+)*", text)
    return float(match[1]) if match else None


def _moment(text: str) -> float | None:
    if not text:
        return None
    from email.utils import parsedate_to_datetime  # Slow to import, and seldom needed.

    try:
        date = parsedate_to_datetime(text)
        # The asctime form names no zone, and means GMT.
        return date.replace(tzinfo=date.tzinfo or timezone.utc).timestamp()
    except (ValueError, OverflowError, IndexError):
        return None


def _until(moment: float | None, headers: Mapping[str, str]) -> float | None:
    if moment is None:
        return None
    now = _moment(headers.get("date", ""))  # The server's clock, as ours may differ from it.
    return max(0.0, moment - (time.time() if now is None else now))
