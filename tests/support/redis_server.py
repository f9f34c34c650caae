import socket
import subprocess
import tempfile
import time

from tests.support.programs import free_port, require
from tests.support.tasks import PATIENCE


class RedisServer:
    """A real server on loopback, which keeps nothing on disk unless told to `SAVE`."""

    def __init__(self, *options):
        self._program, self._options, self.port = require("redis-server"), options, free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def start(self):
        where = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", self._folder.name, "--save", ""]
        self.process = subprocess.Popen([self._program, *where, *self._options], stdout=subprocess.DEVNULL)
        give_up = time.monotonic() + PATIENCE
        while True:
            try:
                return socket.create_connection(("127.0.0.1", self.port)).close()
            except ConnectionRefusedError:
                assert self.process.poll() is None and time.monotonic() < give_up
                time.sleep(0.005)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()
