"""One step on shared rates: reserving starts against all of them, or none.

`redis/rate.lua` does the same on a server, which may also lose its data. A start is reserved only when it is
near. Until then the asker stands in each limit's line, which lets a higher priority go first.
"""

import json
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, NamedTuple

from .._shared.fleet_finder import STARTED
from ._tables import Tables

_KEEP = 10.0  # Seconds for which a count outlives its use.
_KEEP_PACE = 3600.0
_ASK_WITHIN = 0.25  # So that a process in line soon hears of a refund, or that another has left.
_FINDERS_TERM = 1.0


class _Place(NamedTuple):
    """One with no span has just been served and has more to come. It holds back only lower priorities."""

    id: str
    since: float
    priority: float = 0.0
    span: float = 0.0  # The seconds that its start will take.
    due: float = 0.0
    late_at: float = 0.0  # One that is frozen or dead keeps its place for a while, but holds nobody back.


@dataclass
class _State:
    """What is stored of one limit, beside its log."""

    rate: str
    latest: float = 0.0  # The latest start that is reserved.
    next: float = 0.0
    next_call: float = 0.0
    cooldown: float = 0.0
    used: float = 0.0  # The sum of the log.
    last_entry: int = 0
    refunded_at: float = 0.0
    top_priority: float = 0.0
    top_until: float = 0.0
    line: list[Any] = field(default_factory=list)
    # Of an automatic rate.
    pace: list[float] = field(default_factory=list)
    finder: str = ""
    finder_until: float = 0.0
    reports: list[Any] = field(default_factory=list)


class _Limit(_State):
    """One limit's state, during one asker's step."""

    def __init__(self, tables: Tables, key: str, index: int, ask: dict[str, Any]) -> None:
        self.given = ask["limits"][index]
        super().__init__(**{"rate": self.given["rate"], **tables.load(key)})
        self.is_automatic = self.given["rate"] == "auto"
        self._tables = tables
        self._key = key
        self._ask = ask
        self._now = tables.now
        self._amount: float = ask["amounts"][index]
        self._priority = float(ask["priority"])
        self._is_higher_about = self._now < self.top_until and self._priority < self.top_priority
        self._gap: float = self._follow_finder() if self.is_automatic else self.given["gap"]
        self._places = {it.id: it for it in map(_Place._make, self.line) if self._now < it.late_at + _KEEP}
        self._own = self._join_line()

    def save(self, cooldown: float) -> None:
        self.cooldown = cooldown
        self.line = list(self._places.values())
        state = {it.name: getattr(self, it.name) for it in fields(_State)}
        in_use_until = max(self._now, cooldown, self.next, self.latest + self.given["per"])
        self._tables.save(self._key, state, in_use_until + (_KEEP_PACE if self.is_automatic else _KEEP))

    # The log

    def _record(self, start: float, amount: float) -> None:
        self.last_entry += 1
        self.used += amount
        self._tables.write_entry(
            self._key, self.last_entry, start + self._ask["grace"] + self.given["per"], amount
        )
        self.next = max(self.next, start) + amount * self._gap

    def forget_until(self, start: float) -> None:
        for entry, expiry, amount in self._tables.entries(self._key):
            if expiry > start:
                return self._tables.drop_entries(self._key, entry - 1)
            self.used -= amount
        self._tables.drop_entries(self._key, self.last_entry)
        self.used = 0.0  # Rounding must not add up for ever.

    def correct(self, fix: dict[str, Any]) -> None:
        if fix["debt"] > 0:
            return self._record(max(self._now, self.latest), fix["debt"])
        logged = self._tables.amount_of(self._key, fix["index"], fix["expiry"])
        freed = max(0.0, logged - fix["amount"])
        if freed:
            self._tables.write_entry(self._key, fix["index"], fix["expiry"], fix["amount"])
            self.used -= freed
        if self.is_automatic:  # Its log is too short to tell, and it only ever gives back a whole start.
            freed = 1
        self.next -= freed * self._gap
        if fix["is_call"]:
            self.next_call -= freed * self._gap
        if fix["was_used"] and freed:
            self.refunded_at = self._now

    # Starting

    def earliest_start(self) -> float:
        if not self._amount:
            return self.latest
        # Calls keep their own distance, or tasks that refund their starts together would send together.
        start = max(self.latest, self.next, self.next_call if self._ask["is_call"] else 0.0)
        excess = self.used + self._amount - self.given["count"] * (1 + 1e-12)
        for _, expiry, amount in self._tables.entries(self._key) if excess > 0 else ():
            start = max(start, expiry)
            excess -= amount
            if excess <= 0:
                break
        return start

    def turn_at(self, start: float) -> float:
        """Now, if the asker may reserve that start, and otherwise when it should ask again."""
        now = self._now
        usual_lead: float = self._ask["lead"]
        if not self._amount and start <= now + usual_lead:
            return now
        ahead = self._places_ahead()
        span_ahead = sum(place.span for place in ahead)
        is_outranked = any(place.priority > self._priority for place in ahead)
        # A higher priority that was here lately may be back at any moment, so each start stays open longer.
        lead: float = self._ask["short_lead"] if self._is_higher_about else usual_lead
        # In bursts, those ahead go first, but then leave no gap.
        expected = max(start, self.next + span_ahead) if self._gap else start
        if (expected if self._gap else start + span_ahead) <= now + lead and not is_outranked:
            return now
        # Nobody knows for how long a higher priority will go on, so it asks less often the longer that has.
        pause = max(usual_lead / 2, (now - self._own.since) / 10) if is_outranked else usual_lead / 10
        return max(now + pause, expected - 0.75 * lead, *(place.due for place in ahead if place.span))

    def take(self, start: float, is_replacement: bool) -> int:
        """Returns its entry in the log."""
        self.latest = start
        if not self._is_higher_about:
            self.top_priority = self._priority
            self.top_until = start + 1
        self.forget_until(start)
        lateness = max(0.0, start - self.next)
        made_up = lateness if is_replacement else min(lateness, self._excused_lateness())
        self._record(start, self._amount)
        self.next -= made_up
        if self._ask["is_call"]:
            self.next_call = max(self.next_call, start) + self._amount * self._gap
        if self.is_automatic:
            self.reports.append([repr(start), STARTED])
        return self.last_entry

    def _excused_lateness(self) -> float:
        """A refund frees time that passes before the line hears of it. That is made up for."""
        is_recent = self._now <= self.refunded_at + 2 * _ASK_WITHIN
        return _ASK_WITHIN if is_recent and self._now < self._own.late_at else 0.0

    # The line. The asker stands in it throughout its step.

    def _join_line(self) -> _Place:
        own = self._places.get(self._ask["id"], _Place(self._ask["id"], self._now))
        if not own.span:  # It was not waiting, so it goes to the back.
            self._places.pop(own.id, None)
        self._places[own.id] = own._replace(priority=self._priority)
        return self._places[own.id]

    def _places_ahead(self) -> list[_Place]:
        in_turn = sorted(self._places.values(), key=attrgetter("priority"), reverse=True)
        return [place for place in in_turn[: in_turn.index(self._own)] if self._now < place.late_at]

    def wait_in_line(self, due: float) -> None:
        span = self._amount * (self._gap or self.given["per"] / self.given["count"])
        self._hold_place(self._own.since if self._own.span else self._now, span, due)

    def leave_line(self) -> None:
        del self._places[self._own.id]
        if self._ask["has_more"]:
            self._hold_place(self._now, 0.0, self.latest)

    def _hold_place(self, since: float, span: float, due: float) -> None:
        late_at = min(due, self._now + _ASK_WITHIN) + 2 * self._ask["lead"]
        self._places[self._own.id] = _Place(self._own.id, since, self._priority, span, due, late_at)

    # An automatic rate

    def _follow_finder(self) -> float:
        """Returns the gap between starts."""
        self.reports += self._ask["reports"]
        if not self.pace or (self.finder == self._ask["id"] and self._ask["is_finder"]):
            self.pace = self._ask["pace"]
        return float(max(self.pace[1], 1 / self.given["ceiling"]))

    def news_for_finder(self) -> str:
        """The pace, and any reports if the asker is the one to hear them. A closed one hands that on."""
        if self.finder != self._ask["id"] and self._now < self.finder_until:
            return json.dumps([self.pace, False])
        news = json.dumps([self.pace, self.reports])
        self.finder = self._ask["id"]
        self.finder_until = 0.0 if self._ask["is_closed"] else self._now + _FINDERS_TERM
        self.reports = []
        return news


def reserve(tables: Tables, keys: list[str], ask: dict[str, Any]) -> list[Any]:
    now = tables.now
    limits = [_Limit(tables, key, index, ask) for index, key in enumerate(keys)]
    for number, limit in enumerate(limits, start=1):
        if limit.rate != limit.given["rate"]:
            return ["conflict", number, limit.rate]
    cooldown = max(now + ask["cooldown"], *(limit.cooldown for limit in limits))
    for fix in ask["corrections"]:
        limits[fix["limit"] - 1].correct(fix)
    for limit in limits:
        limit.forget_until(now)

    reserved: list[list[Any]] = []
    due = now
    while len(reserved) < ask["starts"]:
        start = max(cooldown, *(limit.earliest_start() for limit in limits))
        # A start that takes the place of a refunded one has had its turn.
        is_replacement = len(reserved) < ask["refunds"] and start <= now + ask["lead"]
        due = now if is_replacement else max(limit.turn_at(start) for limit in limits)
        if due > now:
            break
        reserved.append([repr(start), *(limit.take(start, is_replacement) for limit in limits)])

    news = next((limit.news_for_finder() for limit in limits if limit.is_automatic), "")
    for limit in limits:
        if ask["starts"] and not reserved:
            limit.wait_in_line(due)
        else:
            limit.leave_line()
        limit.save(cooldown)
    return [now, cooldown, min(due, now + _ASK_WITHIN), news, *reserved]
