"""Real servers on loopback. TASKQUEUE_REDIS_SERVER may name another program, such as valkey-server."""

import os
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.programs import free_port, require
from tests.support.tasks import PATIENCE


def wait_until(condition, patience=PATIENCE):
    give_up = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.005)


class RedisServer:
    """It keeps nothing on disk unless told to `SAVE`."""

    def __init__(self, *options, config=""):
        self._program = os.environ.get("TASKQUEUE_REDIS_SERVER") or require("redis-server")
        self._options, self._config, self.port = options, config, free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def client(self, **settings):
        import redis

        return redis.Redis("127.0.0.1", self.port, **settings)

    def start(self):
        where = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", self._folder.name]
        command = [self._program, self._config_file, *where, *self._options]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_until(self._is_listening)

    def _is_listening(self):
        assert self.process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._config_file = Path(self._folder.name, "server.conf")
        self._config_file.write_text(self._config or 'save ""\nrepl-diskless-sync-delay 0\n')
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()


@contextmanager
def watched_by_sentinel():
    """Yields a `redis.Sentinel` that knows the service "main", its master and its replica."""
    import redis

    with ExitStack() as servers:
        master = servers.enter_context(RedisServer())
        replica = servers.enter_context(RedisServer("--replicaof", "127.0.0.1", str(master.port)))
        wait_until(lambda: replica.client().info("replication")["master_link_status"] == "up")
        config = (
            f"sentinel monitor main 127.0.0.1 {master.port} 1\n"
            "sentinel down-after-milliseconds main 1000\n"
            "sentinel failover-timeout main 3000\n"
        )
        watcher = servers.enter_context(RedisServer("--sentinel", config=config))
        sentinel = redis.Sentinel([("127.0.0.1", watcher.port)])

        def knows_replica():
            replicas = sentinel.sentinels[0].sentinel_slaves("main")
            return any(known["master-link-status"] == "ok" for known in replicas)

        wait_until(knows_replica, 3 * PATIENCE)
        yield sentinel, master, replica
