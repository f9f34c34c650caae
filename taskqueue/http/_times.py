"""Numbers, spans and moments as servers write them. Whatever makes no sense is read as None."""

import re
import time
from collections.abc import Mapping
from datetime import datetime, timezone
from functools import lru_cache

# No quota lasts much over a year, so a longer wait is a mistake, and must not make a queue give up.
LONGEST_WAIT = 400 * 86400.0
_EPOCH_SECONDS = 1e9  # September 2001 as a moment, 31 years as a span.
_EPOCH_MILLISECONDS = 1e12
_LONGEST_TEXT = 64

# Stricter than float(), which takes "nan", "-1" and "1e999".
_DECIMAL = r"[0-9]{1,15}(?:\.[0-9]{1,20})?"
# Clients join a repeated header with commas, and some servers add parameters.
_NUMBER = re.compile(rf"({_DECIMAL}) *(?:$|;|, ?[0-9])")
_SPAN_PART = re.compile(rf"({_DECIMAL})(ms|[dhms])")
_SPAN_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_ISO_MOMENT = re.compile(
    r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d)(?::(\d\d(?:\.\d+)?))?(?:Z|([+-]\d\d):?(\d\d))?", re.IGNORECASE
)


def number(text: str) -> float | None:
    """The number that a header starts with."""
    match = _NUMBER.match(text)
    return float(match[1]) if match else None


def seconds_until(text: str, headers: Mapping[str, str]) -> float | None:
    """How far off a time is that is given as seconds, a span like "6m0s", an epoch or a date."""
    seconds = number(text)
    if seconds is not None and seconds < _EPOCH_SECONDS:
        return plausible(seconds)
    if seconds is not None:
        return _until(seconds if seconds < _EPOCH_MILLISECONDS else seconds / 1000, headers)
    if not 0 < len(text) <= _LONGEST_TEXT:
        return None
    if not _SPAN_PART.sub("", text):
        return plausible(sum(float(count) * _SPAN_UNITS[unit] for count, unit in _SPAN_PART.findall(text)))
    return _until(_moment(text), headers)


def seconds_between(earlier: str, later: str) -> float:
    """It is 0 if either makes no sense."""
    start = _moment(earlier[:_LONGEST_TEXT])
    end = _moment(later[:_LONGEST_TEXT])
    return 0.0 if start is None or end is None else end - start


def plausible(seconds: float) -> float | None:
    return round(seconds, 6) if seconds <= LONGEST_WAIT else None  # Less than a microsecond is no time.


def _until(moment: float | None, headers: Mapping[str, str]) -> float | None:
    if moment is None:
        return None
    # The server's clock, as ours may differ from it. `Date` is rounded down, so the wait is never too short.
    now = _moment(headers.get("date", "")[:_LONGEST_TEXT])
    return plausible(max(0.0, moment - (time.time() if now is None else now)))


@lru_cache(maxsize=64)  # The replies of one second share their dates.
def _moment(text: str) -> float | None:
    try:
        if match := _ISO_MOMENT.fullmatch(text):
            day, minute, seconds, zone_hours, zone_minutes = match.groups()
            zone = f"{zone_hours or '+00'}:{zone_minutes or '00'}"
            return datetime.fromisoformat(f"{day}T{minute}{zone}").timestamp() + float(seconds or 0)
        from email.utils import parsedate_to_datetime  # Slow to import, and seldom needed.

        date = parsedate_to_datetime(text)
        # The asctime form names no zone, and means GMT.
        return date.replace(tzinfo=date.tzinfo or timezone.utc).timestamp()
    except (ValueError, OverflowError, IndexError):
        return None
