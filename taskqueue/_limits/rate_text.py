"""Reads a rate as people write it, such as "100/min", "10 per 5s" or "auto"."""

import re
import unicodedata
from fractions import Fraction
from functools import lru_cache

from .fixed import Rate
from .interface import Limit

_SECONDS = {
    word: Fraction(seconds)
    for words, seconds in [
        ("ms msec millisecond milliseconds", "0.001"),
        ("s sec secs second seconds", "1"),
        ("m min mins minute minutes", "60"),
        ("h hr hrs hour hours", "3600"),
        ("d day days", "86400"),
        ("w wk week weeks", "604800"),
    ]
    for word in words.split()
}
# A separator only counts before three digits: "1,5/s" could mean two things, so it is refused.
# The number of digits is bounded, so that a period always fits in a float.
_NUMBER = r"(?:[1-9]\d{0,2}(?:[,_ ]\d{3}){1,30}|\d{1,100})(?:\.\d{1,100})?|\.\d{1,100}"
_RATE = re.compile(
    rf"""(?P<count>{_NUMBER}) (?P<thousands>\ ?k\b)? \s*
    (?: (?P<acronym>[a-z]p (?P<initial>[smhd]))
      | (?P<noun>[a-z]+(?:\ [a-z]+)??)?? \s* (?: / | \b(?:per|every|each|in|an?)\b ) \s*
        (?P<periods>{_NUMBER})? \s* (?P<period>[a-z]+) \.?
    )""",
    re.VERBOSE,
)
# Words for what is started. Any other might change the meaning, as "tokens" or "million" would.
_STARTS = re.compile(
    r"[rq]p[smhd]|api|http|web|queries|retries|(search|fetch|batch)(es)?|(req|request|call|query|task|job|start"
    r"|time|hit|op|operation|item|page|url|message|msg|email|mail|event|transaction|read|write|get|post|upload"
    r"|download|file|image|record|row|attempt|lookup|completion|prompt|connection|action|run)s?"
)
_LONGEST_STRETCH = 1000  # A fraction's window is made at most this many times longer, to hold whole starts.


@lru_cache(maxsize=256)
def parse_text(typed: str) -> Limit:
    text = " ".join(unicodedata.normalize("NFKC", typed).lower().split())
    if text == "auto":
        from .automatic import AutoRate

        return AutoRate()
    match = _RATE.fullmatch(text)
    period = match and _SECONDS.get(match["period"] or match["initial"])
    if not match or not period:
        raise ValueError(f'rate must be a count and a period, as in "100/min" or "10 per 5s", not {typed!r}')
    for word in (match["noun"] or match["acronym"] or "").split():
        if not _STARTS.fullmatch(word):
            raise ValueError(
                f"rate must count starts when it is a string, and {word!r} in {typed!r} may mean something "
                'else: leave it out, or for another unit write Rate(90_000, per=60, unit="tokens")'
            )
    count = _exact(match["count"]) * (1000 if match["thousands"] else 1)
    per = _exact(match["periods"] or "1") * period
    if not count or not per:
        raise ValueError(f"rate must have a count and a period above 0, not {typed!r}")
    if count < 1:
        return Rate(1, float(per / count))
    starts = count.limit_denominator(_LONGEST_STRETCH).numerator
    return Rate(starts, float(f"{float(per * starts / count):.15g}"))


def _exact(digits: str) -> Fraction:
    return Fraction(re.sub("[,_ ]", "", digits))
