"""Going on with the body of a GET that has broken off, so that its caller never notices.

The caller has had the headers and some of the body, so the rest must come from the very same content. There
are two ways to be sure of that:

- The server has named a version, by a strong `ETag` or a settled `Last-Modified`. Then it is asked for the
  rest with `Range`, and must name that version again.
- Otherwise it is asked for the whole. The part that the caller has had is read past, and its checksum is
  compared with that of the first time.

If the content has changed, or the server does not come back, the caller gets the error of the break.
"""

import re
import zlib
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from .._values.outcome import Kind
from ._answers import EVENT_STREAM, media_type_of
from ._body import Source
from ._clients.exchange import Exchange
from ._connection import meaning_of
from ._given_up import note_given_up
from ._times import seconds_between

_MOST_WITHOUT_LENGTH = 1024 * 1024
_REST = re.compile(r"bytes (\d{1,20})-(\d{1,20})/(\d{1,20}|\*)")
_PARTIAL_CONTENT = 206


class Content(NamedTuple):
    """What the headers say of a body."""

    status: int
    length: str | None
    part: str | None  # Its `Content-Range`, if the caller has asked for a range itself.
    encoding: str | None
    tag: str | None
    modified: str | None
    version: str | None  # A value for `If-Range`, by which the server vouches for every byte.

    @classmethod
    def of(cls, status: int, headers: Mapping[str, str]) -> "Content":
        return cls(
            status,
            length=headers.get("content-length"),
            part=headers.get("content-range"),
            encoding=headers.get("content-encoding"),
            tag=headers.get("etag"),
            modified=headers.get("last-modified"),
            version=_version_in(headers),
        )

    def is_like(self, first: "Content") -> bool:
        """Whether it may be the same content as at first. Only a date that named a version must be equal."""
        is_equal = self._replace(modified=first.modified, version=first.version) == first
        return is_equal and first.version in (None, self.version)

    def is_rest_of(self, first: "Content", position: int) -> bool:
        match = _REST.fullmatch(self.part or "")
        if self.status != _PARTIAL_CONTENT or match is None:
            return False
        start, last, length = match.groups()
        is_to_the_end = str(int(last) + 1) == (first.length or length)
        # A server that has heeded `If-Range` need not repeat the date.
        is_same_version = self.tag == first.tag and (self.tag or self.modified) in (None, first.version)
        is_same = is_same_version and self.encoding == first.encoding and first.length in (None, length)
        return is_same and is_to_the_end and int(start) == position


def _version_in(headers: Mapping[str, str]) -> str | None:
    if (tag := headers.get("etag")) is not None:
        return None if tag.startswith("W/") else tag
    modified = headers.get("last-modified", "")
    # Dates have whole seconds, so a file may change twice under one of them.
    return modified if seconds_between(modified, headers.get("date", "")) > 1 else None


# Sends the request again with more headers, and gives each good reply to `Download.catch_up`.
AskAgain = Callable[["Download", dict[str, str]], Awaitable[Source | None]]


class Download:
    """A `Source` that outlasts the breaks of another."""

    def __init__(self, source: Source, content: Content, ask_again: AskAgain, *, by_range: bool, sums: bool):
        """`by_range` allows a `Range`. `sums` keeps a checksum, which is slower than a fast connection."""
        self._source = source
        self._content = content
        self._ask_again = ask_again
        self._by_range = by_range
        self._checksum = 0 if sums else None
        self._position = 0
        self._is_at_line_end = False
        self._break: Exception | None = None  # It is kept if the caller's wait for the rest is cancelled.
        self._first_new_piece: bytes | None = None
        self._has_changed = False
        self._is_closed = False

    async def read(self) -> bytes:
        if self._break is None:
            try:
                piece = await self._source.read()
            except Exception as error:
                self._break = error
        if self._break is not None:
            piece = await self._resume(self._break)
        self._position += len(piece)
        self._is_at_line_end = piece.endswith(b"\n")
        if self._checksum is not None and not self._is_feed():
            self._checksum = zlib.crc32(piece, self._checksum)
        return piece

    async def close(self) -> None:
        self._is_closed = True
        self._break = None
        await self._source.close()

    def _is_feed(self, stays_silent: bool = False) -> bool:
        """Whether a body of no stated length is taken for a live feed, whose reader is told of a break.

        Reading past the start of a long feed again would never catch up. And a feed that has no more to say
        falls silent at the end of a line, whereas a download stalls anywhere.
        """
        is_idle = stays_silent and self._is_at_line_end
        return self._content.length is None and (is_idle or self._position > _MOST_WITHOUT_LENGTH)

    async def _resume(self, error: Exception) -> bytes:
        if self._is_closed or self._is_feed() or not meaning_of(error).may_pass:
            raise error
        await self._source.close()
        version = self._content.version if self._by_range else None
        headers = {"Range": f"bytes={self._position}-", "If-Range": version} if version else {}
        self._first_new_piece = None
        with suppress(Exception):  # The caller's client would not raise that from the reading of a body.
            self._source = await self._ask_again(self, headers) or self._source
            if self._first_new_piece is None or self._is_closed:
                await self._source.close()
            else:
                self._break = None
                return self._first_new_piece
        if self._first_new_piece is None and not self._has_changed:
            note_given_up(error)
        raise error

    async def catch_up(self, source: Source, status: int, headers: Mapping[str, str]) -> None:
        """Read a new reply up to the first piece that the caller has not had. Raises if it breaks sooner."""
        content = Content.of(status, headers)
        if self._by_range and content.is_rest_of(self._content, self._position):
            self._first_new_piece = await source.read()
        elif content.is_like(self._content):
            try:
                self._first_new_piece = await self._read_past_old_part(source)
            except Exception as error:
                if not self._is_feed(stays_silent=meaning_of(error).kind is Kind.TIMED_OUT):
                    raise
        self._has_changed = self._first_new_piece is None

    async def _read_past_old_part(self, source: Source) -> bytes | None:
        """Gives the piece that follows it, or `None` if that part has changed."""
        checksum = 0
        left = self._position
        following = b""
        while left:
            piece = await source.read()
            if not piece:
                return None
            old_part = memoryview(piece)[:left]
            following = piece[left:]
            checksum = zlib.crc32(old_part, checksum)
            left -= len(old_part)
        if self._checksum not in (None, checksum):
            return None
        return following or await source.read()


def resumable(
    source: Source, status: int, headers: Mapping[str, str], exchange: Exchange, ask_again: AskAgain
) -> Source:
    """Give a source that resumes, if that is of use for this reply to a GET."""
    if media_type_of(headers) == EVENT_STREAM:
        return source
    content = Content.of(status, headers)
    ranges = headers.get("accept-ranges", "").lower()
    # A range of the caller's own may be signed, and so cannot be replaced.
    by_range = content.version is not None and content.part is None and ranges != "none"
    by_range &= not (exchange.decodes and content.encoding)  # Then our positions are not the server's.
    is_vouched_for = content.version is not None and ranges == "bytes"
    if not (exchange.is_streamed or (by_range and is_vouched_for)):
        return source  # The caller has had none of it, so the whole request can be retried instead.
    return Download(source, content, ask_again, by_range=by_range, sums=not is_vouched_for)
