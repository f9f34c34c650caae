"""Which event loop each coroutine job belongs to. Under the lock."""

import asyncio
import threading

from .._core.gates import RunnerGate
from .._core.job import Job
from .._runtime.loops import LoopHost, Reports
from .._runtime.own_loop import OwnLoop


class Hosts:
    def __init__(self, reports: Reports, runners: set[RunnerGate]) -> None:
        self.all: set[LoopHost] = set()
        self.own: OwnLoop | None = None
        self._open: dict[asyncio.AbstractEventLoop, LoopHost] = {}
        self._reports = reports
        self._runners = runners

    def bind(self, job: Job) -> LoopHost:
        """Tie the job to its loop, or to the queue's own if it has none, until it is over."""
        if job.loop is None:
            self.own = self.own or OwnLoop(self._reports.name, self._reports.lock)
            self.own.hold()
            job.loop = self.own.loop
        host = self._open.get(job.loop)
        if host is None:
            host = LoopHost(job.loop, self._reports)
            self.all.add(host)
            self._runners.add(host.gate)
            host.open()
            self._open[job.loop] = host
        job.host = host
        host.jobs.add(job)
        return host

    def unbind(self, job: Job) -> None:
        host: LoopHost = job.host
        job.host = None
        host.jobs.discard(job)
        if not host.jobs:
            self.seal(host)
            self.all.discard(host)
            self._runners.discard(host.gate)
            host.dismiss()
            if self.own is not None and host.loop is self.own.loop and host.loop not in self._open:
                self.own.release()

    def seal(self, host: LoopHost) -> None:
        """Later jobs for its loop, such as clean-up work on a dying one, get a new host."""
        if self._open.get(host.loop) is host:
            del self._open[host.loop]

    def borrowed(self) -> list[LoopHost]:
        return [host for host in self.all if self.own is None or host.loop is not self.own.loop]

    def stopped_here(self) -> list[asyncio.AbstractEventLoop]:
        """Loops that this thread ran last, and that nobody runs now."""
        here = threading.get_ident()
        return [host.loop for host in self.borrowed() if host.thread == here and not host.loop.is_running()]
