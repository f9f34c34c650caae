"""One step on shared rates: reserving starts against all of them, or none.

`redis/rate.lua` does the same on a server, which may also lose its data. A start is reserved only when it is
near. Until then the asker stands in each limit's line, which lets a higher priority go first.
"""

import json
from dataclasses import dataclass, field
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
    priority: float
    span: float  # The seconds that its start will take.
    due: float
    late_at: float  # One that is frozen or dead keeps its place for a while, but then holds nobody back.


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


class _Limit:
    def __init__(self, tables: Tables, key: str, index: int, ask: dict[str, Any]) -> None:
        self.given = ask["limits"][index]
        self.state = _State(**(tables.load(key) or {"rate": self.given["rate"]}))
        self.amount: float = ask["amounts"][index]
        self.is_automatic = self.given["rate"] == "auto"
        self._tables = tables
        self._key = key
        self._ask = ask
        self._now = tables.now
        self._priority = float(ask["priority"])
        self._line = [_Place(*place) for place in self.state.line]
        self._gap = self._follow_finder() if self.is_automatic else self.given["gap"]

    # The log

    def _record(self, start: float, amount: float) -> None:
        state = self.state
        state.last_entry += 1
        state.used += amount
        self._tables.write_entry(
            self._key, state.last_entry, start + self._ask["grace"] + self.given["per"], amount
        )
        state.next = max(state.next, start) + amount * self._gap

    def forget_until(self, start: float) -> None:
        last = 0
        for entry, expiry, amount in self._tables.entries(self._key):
            if expiry > start:
                break
            last = entry
            self.state.used -= amount
        else:
            self.state.used = 0.0
        if last:
            self._tables.drop_entries(self._key, last)

    def correct(self, fix: dict[str, Any]) -> None:
        state = self.state
        if fix["debt"] > 0:
            self._record(max(self._now, state.latest), fix["debt"])
            return
        entry, expiry, amount = self._tables.entries(self._key, fix["index"]).fetchone() or (0, 0.0, 0.0)
        is_logged = entry == fix["index"] and abs(expiry - fix["expiry"]) < 1e-6
        freed = max(0.0, amount - fix["amount"]) if is_logged else 0.0
        if freed:
            self._tables.write_entry(self._key, entry, expiry, fix["amount"])
            state.used -= freed
        if self.is_automatic:  # Its log is too short to tell, and it only ever gives back a whole start.
            freed = 1
        state.next -= freed * self._gap
        if fix["is_call"]:
            state.next_call -= freed * self._gap
        if fix["was_used"] and freed:
            state.refunded_at = self._now

    # Starting

    def spaced(self) -> float:
        state = self.state
        if not self.amount:
            return state.latest
        # Calls keep their own distance, or tasks that refund their starts together would send together.
        return max(state.latest, state.next, state.next_call if self._ask["is_call"] else 0.0)

    def earliest_fit(self, start: float) -> float:
        excess = self.state.used + self.amount - self.given["count"] * (1 + 1e-12)
        for _, expiry, amount in self._tables.entries(self._key) if self.amount and excess > 0 else ():
            start = max(start, expiry)
            excess -= amount
            if excess <= 0:
                break
        return start

    def turn_at(self, start: float) -> float | None:
        """When to ask again, or `None` if the asker may reserve that start now."""
        now = self._now
        ask = self._ask
        state = self.state
        if not self.amount and start <= now + ask["lead"]:
            return None
        own = self._own_place()
        ahead = self._places_ahead(own)
        span_ahead = sum(place.span for place in ahead)
        is_outranked = any(place.priority > self._priority for place in ahead)
        # A higher priority that was here lately may be back at any moment, so each start stays open longer.
        is_higher_about = now < state.top_until and self._priority < state.top_priority
        lead = ask["short_lead"] if is_higher_about else ask["lead"]
        # In bursts, those ahead go first, but then leave no gap.
        expected = max(start, state.next + span_ahead) if self._gap else start
        if (expected if self._gap else start + span_ahead) <= now + lead and not is_outranked:
            return None
        # Nobody knows for how long a higher priority will go on, so it asks less often the longer that has.
        waited = now - own.since if own else 0.0
        pause = max(ask["lead"] / 2, waited / 10) if is_outranked else ask["lead"] / 10
        return float(max(now + pause, expected - 0.75 * lead, *(place.due for place in ahead if place.span)))

    def take(self, start: float, is_replacement: bool) -> int:
        """Returns its entry in the log."""
        state = self.state
        state.latest = start
        if self._priority >= state.top_priority or self._now >= state.top_until:
            state.top_priority = self._priority
            state.top_until = start + 1
        self.forget_until(start)
        lateness = max(0.0, start - state.next)
        made_up = lateness if is_replacement else min(lateness, self._excused_lateness())
        self._record(start, self.amount)
        state.next -= made_up
        if self._ask["is_call"]:
            state.next_call = max(state.next_call, start) + self.amount * self._gap
        if self.is_automatic:
            state.reports.append([repr(start), STARTED])
        return state.last_entry

    def _excused_lateness(self) -> float:
        """A refund frees time that passes before the line hears of it. That is made up for."""
        own = self._own_place()
        is_recent = self._now <= self.state.refunded_at + 2 * _ASK_WITHIN
        return _ASK_WITHIN if is_recent and own is not None and self._now < own.late_at else 0.0

    # The line

    def _own_place(self) -> _Place | None:
        return next((place for place in self._line if place.id == self._ask["id"]), None)

    def _places_ahead(self, own: _Place | None) -> list[_Place]:
        position = self._line.index(own) if own is not None and own.span else len(self._line)
        return [
            place
            for index, place in enumerate(self._line)
            if place is not own
            and self._now < place.late_at
            and (place.priority > self._priority or (place.priority == self._priority and index < position))
        ]

    def _update_line(self, due: float | None) -> None:
        now = self._now
        ask = self._ask
        own = self._own_place()
        keeps_place = own is not None and own.span > 0 and due is not None
        line = [it for it in self._line if (keeps_place if it is own else now < it.late_at + _KEEP)]
        span = 0.0 if due is None else self.amount * (self._gap or self.given["per"] / self.given["count"])
        at = self.state.latest if due is None else due
        place = _Place(ask["id"], now, self._priority, span, at, min(at, now + _ASK_WITHIN) + 2 * ask["lead"])
        if own is not None and keeps_place:
            line[line.index(own)] = place._replace(since=own.since)
        elif due is not None or ask["has_more"]:
            line.append(place)
        self.state.line = line

    # An automatic rate

    def _follow_finder(self) -> float:
        state = self.state
        ask = self._ask
        state.reports += ask["reports"]
        if not state.pace or (state.finder == ask["id"] and ask["is_finder"]):
            state.pace = ask["pace"]
        return float(max(state.pace[1], 1 / self.given["ceiling"]))

    def news_for_finder(self) -> str:
        """The pace, and any reports if the asker is the one to hear them. A closed one hands that on."""
        state = self.state
        ask = self._ask
        if state.finder != ask["id"] and self._now < state.finder_until:
            return json.dumps([state.pace, False])
        news = json.dumps([state.pace, state.reports])
        state.finder = ask["id"]
        state.finder_until = 0.0 if ask["is_closed"] else self._now + _FINDERS_TERM
        state.reports = []
        return news

    def save(self, cooldown: float, due: float | None) -> None:
        """`due` is `None` unless the asker waits."""
        state = self.state
        state.cooldown = cooldown
        self._update_line(due)
        in_use_until = max(self._now, cooldown, state.next, state.latest + self.given["per"])
        self._tables.save(self._key, vars(state), in_use_until + (_KEEP_PACE if self.is_automatic else _KEEP))


def reserve(tables: Tables, keys: list[str], ask: dict[str, Any]) -> list[Any]:
    now = tables.now
    limits = [_Limit(tables, key, index, ask) for index, key in enumerate(keys)]
    for number, limit in enumerate(limits, start=1):
        if limit.state.rate != limit.given["rate"]:
            return ["conflict", number, limit.state.rate]
    cooldown = max(now + ask["cooldown"], *(limit.state.cooldown for limit in limits))
    for fix in ask["corrections"]:
        limits[fix["limit"] - 1].correct(fix)
    for limit in limits:
        limit.forget_until(now)

    reserved: list[list[Any]] = []
    due = now
    while len(reserved) < ask["starts"]:
        start = max(cooldown, *(limit.spaced() for limit in limits))
        for limit in limits:
            start = limit.earliest_fit(start)
        # A start that takes the place of a refunded one has had its turn.
        is_replacement = len(reserved) < ask["refunds"] and start <= now + ask["lead"]
        turns = [] if is_replacement else list(filter(None, (limit.turn_at(start) for limit in limits)))
        if turns:
            due = max(turns)
            break
        reserved.append([repr(start), *(limit.take(start, is_replacement) for limit in limits)])

    news = next((limit.news_for_finder() for limit in limits if limit.is_automatic), "")
    for limit in limits:
        limit.save(cooldown, due if ask["starts"] and not reserved else None)
    return [now, cooldown, min(due, now + _ASK_WITHIN), news, *reserved]
