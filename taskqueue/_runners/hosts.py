"""Which event loop each coroutine job belongs to. Under the lock."""

import asyncio
import threading

from .._scheduling.gates import RunnerGate
from .._scheduling.job import Job
from .loops import LoopHost, Reports
from .own_loop import OwnLoop


class Hosts:
    def __init__(self, reports: Reports, runners: set[RunnerGate]) -> None:
        # Each with the queue's loop that it keeps running, ours or another's, unless it is on the user's.
        self.all: dict[LoopHost, OwnLoop | None] = {}
        self.own: OwnLoop | None = None
        self._open: dict[asyncio.AbstractEventLoop, LoopHost] = {}
        self._reports = reports
        self._runners = runners

    def bind(self, job: Job) -> LoopHost:
        """Tie the job to its loop, or to the queue's own if it has none, until it is over."""
        host = self._open.get(job.loop) or self._host_for(job.loop)
        job.loop, job.host = host.loop, host
        host.jobs.add(job)
        return host

    def _host_for(self, loop: asyncio.AbstractEventLoop | None) -> LoopHost:
        kept = None if loop is None else OwnLoop.of(loop)
        if loop is None or (kept and kept.is_closed):
            kept = self.own = self.own or OwnLoop(self._reports.name)
            loop = kept.loop
        if loop not in self._open:
            host = LoopHost(loop, self._reports)
            if kept:
                kept.hold(host)
            self.all[host] = kept
            self._runners.add(host.gate)
            host.open()
            self._open[loop] = host
        return self._open[loop]

    def unbind(self, job: Job) -> None:
        host: LoopHost = job.host
        job.host = None
        host.jobs.discard(job)
        if not host.jobs:
            self.dismiss(host)

    def dismiss(self, host: LoopHost) -> None:
        self.seal(host)
        self._runners.discard(host.gate)
        host.dismiss()
        if kept := self.all.pop(host, None):
            kept.release(host)

    def seal(self, host: LoopHost) -> None:
        """Later jobs for its loop, such as clean-up work on a dying one, get a new host."""
        if self._open.get(host.loop) is host:
            del self._open[host.loop]

    def borrowed(self) -> list[LoopHost]:
        return [host for host, kept in self.all.items() if kept is None]

    def stopped_here(self) -> list[asyncio.AbstractEventLoop]:
        """Loops that this thread ran last, and that nobody runs now."""
        here = threading.get_ident()
        return [host.loop for host in self.borrowed() if host.thread == here and not host.loop.is_running()]
