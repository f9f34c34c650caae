"""What an error says in its own words, whichever service has sent it.

An error often quotes the user's input, and a prompt may well speak of rate limits. So only the fields that
hold a message or a code are read, without what they have in quotation marks. A phrase that also stands in
the request does not count either.

All text is brought into one form first, in which `rateLimitExceeded`, `RATE_LIMIT_EXCEEDED` and
"Rate-limit exceeded" are alike.
"""

import re
from collections.abc import Iterator
from itertools import islice
from urllib.parse import unquote_plus

from ._json import parsed
from ._reply import Reply

_OWN_FIELD = re.compile(
    r"(?:error)?_*(?:s|messages?|msg|details?|description|title|summary|code|type|name|reason|status|fault)?"
    r"|policyname|faultstring|metadata|meta",
    re.IGNORECASE,
)
_OWN_ELEMENT = re.compile(r"<(?:code|message|title|h1)>([^<]*)", re.IGNORECASE)
_QUOTED = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*"|`[^`]*`|\u201c[^\u201d]*\u201d)(?!\w)""")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|/|\.(?!\d)")
_MOST_FIELDS = 20
_LONGEST_FIELD = 1000

_GAP = r"(?: \w+){0,5}?"  # A few words of the same sentence.
_PAST = "(?:exceeded|reached|hit)"
_LIMIT = r"(?:rate ?|(?:request|call)s? )limits?"
_LIMIT_REACHED = re.compile(
    rf"\b(?:{_LIMIT}{_GAP} {_PAST}|{_PAST}{_GAP} {_LIMIT}|rate ?limited|rate exceeded|throttled"
    r"|too many (?:\w+ )?(?:requests|calls)(?! (?:in|for|per) (?:\w+ )?batch))\b"
)

_SPENT = "(?:exceeded|reached|exhausted|depleted|used up|too low)"
_SPENDING = "(?:exceeded|reached|exhausted|depleted|used|insufficient|out of|not enough)"


def _used_up(what: str) -> str:
    return rf"\b(?:(?:{what}){_GAP} {_SPENT}|{_SPENDING}{_GAP} (?:{what}))\b"


# Many a service has balances and daily limits that are no concern of the queue's, and turns down one payment
# for those. So the less a status says by itself, the plainer the words must be.
_OF_THE_ACCOUNT = (
    r"credit balance|api usage limits?|(?:spend(?:ing)?|billing hard) (?:limit|cap)|insufficient quota"
)
_WHEN_FORBIDDEN = rf"{_OF_THE_ACCOUNT}|credits|budget|(?:key|usage|daily|monthly) (?:limit|cap|quota)"
_USED_UP_BY_STATUS = {
    400: re.compile(_used_up(_OF_THE_ACCOUNT) + "|insufficient quota"),
    402: re.compile(_used_up(f"{_WHEN_FORBIDDEN}|balance|credit") + "|insufficient quota"),
    403: re.compile(_used_up(_WHEN_FORBIDDEN) + "|insufficient quota"),
}
_USED_UP_IN_A_REFUSAL = re.compile(
    _used_up(f"{_WHEN_FORBIDDEN}|balance|credit")
    + r"|insufficient quota|(?:per|/) (?:1 )?(?:day|month)\b"
    + r"|(?:daily|monthly)(?: (?:\w+ )?(?:limit|cap|quota|allowance)| \.|$)"
)
# After such a time it will do to wait. A card is one customer's.
_SHORT_OF_GIVING_UP = re.compile(r"\b(?:(?:sec|second|min|minute|hour)s?|hourly|[rt]pm|\d+ m?s|card)\b")


class Wording:
    def __init__(self, reply: Reply) -> None:
        fields = islice(own_fields(reply.body), _MOST_FIELDS)
        unquoted = (_QUOTED.sub(" ", field[:_LONGEST_FIELD]) for field in fields)
        self._text = " . ".join(" ".join(_WORD.findall(field)) for field in unquoted).lower()
        self._reply = reply

    def says_limit_was_reached(self) -> bool:
        return self._says(_LIMIT_REACHED)

    def says_used_up(self, is_refusal: bool) -> bool:
        """Whether credit or an allowance is used up, so that waiting cannot help."""
        status = 403 if self._reply.is_event else self._reply.status
        pattern = _USED_UP_IN_A_REFUSAL if is_refusal else _USED_UP_BY_STATUS.get(status)
        return pattern is not None and self._says(pattern) and not _SHORT_OF_GIVING_UP.search(self._text)

    def _says(self, pattern: re.Pattern[str]) -> bool:
        return any(not self._was_sent(match[0]) for match in pattern.finditer(self._text))

    def _was_sent(self, phrase: str) -> bool:
        in_any_form = re.compile(r"[\W_]{0,9}".join(map(re.escape, phrase.split())), re.IGNORECASE)
        parts = (it.decode(errors="replace") if isinstance(it, bytes) else str(it) for it in self._reply.sent)
        return any(in_any_form.search(unquote_plus(part)) for part in parts)


def own_fields(body: str) -> Iterator[str]:
    if (document := parsed(body)) is not None:
        return _own_strings(document)
    text = body.lstrip()
    if text.startswith("<"):
        return (match[1] for match in _OWN_ELEMENT.finditer(text))
    return iter(() if text.startswith(("{", "[")) else (text,))


def _own_strings(document: object) -> Iterator[str]:
    to_visit = [document]
    for value in to_visit:
        if isinstance(value, str):
            yield value
        elif isinstance(value, list):
            to_visit += value
        elif isinstance(value, dict):
            to_visit += (part for name, part in value.items() if _OWN_FIELD.fullmatch(name))
