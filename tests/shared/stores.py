"""What the contract's tests need to know about each store."""

import json
import os
import signal
import sqlite3
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path

from taskqueue import local
from taskqueue.local import _file
from taskqueue.local._rate import _Place
from tests.support.tasks import PATIENCE


class _Store:
    def source(self, kind, limit):
        """An expression for such a limit, in another process."""
        module = f"__import__({self.module.__name__!r}, fromlist=['*'])"
        return f"{module}.{kind}({limit!r}, name='api', **{self.where!r})"

    def freeze(self, process):
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)


class InFile(_Store):
    module = local

    def __init__(self, folder):
        self.path = Path(folder, "limits.db")
        self.where = {"path": str(self.path)}
        self.elsewhere = {"path": Path(folder, "other.db")}

    def query(self, sql, *values):
        with closing(sqlite3.connect(self.path, timeout=PATIENCE, isolation_level=None)) as db:
            return db.execute(sql, values).fetchall()

    def read(self, key, field):
        if not (self.path.exists() and self.path.stat().st_size):
            return None
        for (state,) in self.query("SELECT state FROM counts WHERE key = ?", key):
            value = json.loads(state)[field]
            return [_Place(*place)._asdict() for place in value] if field == "line" else value

    def contents(self):
        return repr([self.query(f"SELECT * FROM {table}") for table in ("counts", "log", "rings")])

    def connections(self):
        return sum(it._path == os.path.realpath(self.path) for it in list(_file._connections))

    @contextmanager
    def locked(self):
        with closing(sqlite3.connect(self.path, timeout=PATIENCE, isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")
            yield

    def freeze(self, process):
        """At a moment when it does not hold the file's lock."""
        with self.locked():
            super().freeze(process)


class OnRedis(_Store):
    def __init__(self, server):
        self.module = import_module("taskqueue.redis")
        self.where = {"redis": server.url}
        self.elsewhere = {"redis": server.url.removesuffix("0") + "1"}
        self._client = server.client(decode_responses=True)

    def read(self, key, field):
        return json.loads(self._client.hget(key, field) or "null")

    def contents(self):
        return repr({key: self._client.hgetall(key) for key in self._client.scan_iter()})

    def connections(self):
        return len(self._client.client_list()) - 1
