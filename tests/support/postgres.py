"""A real PostgreSQL server on loopback, with few connections."""

import os
import shutil
import signal
import subprocess
import tempfile

import pytest

from tests.support.programs import free_port, require
from tests.support.redis_server import wait_until


class Postgres:
    def __init__(self, connections):
        self._psycopg = pytest.importorskip("psycopg")
        self._connections = connections
        self._port = free_port()
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.

    def connect(self):
        return self._psycopg.connect(host="127.0.0.1", port=self._port, user="test", dbname="postgres")

    def start(self):
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self._port,
            "unix_socket_directories": "",
            "max_connections": self._connections,
            "superuser_reserved_connections": 0,
            "fsync": "off",
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        command = [require("postgres"), "-D", self._folder, *options]
        self._process = subprocess.Popen(command, user=self._user, cwd="/", stderr=subprocess.DEVNULL)
        wait_until(self._is_ready, 60)

    def _is_ready(self):
        assert self._process.poll() is None
        try:
            self.connect().close()
        except self._psycopg.OperationalError as error:
            return "too many clients" in str(error)
        return True

    def stop(self):
        """A fast shutdown, which ends every session and rolls its transaction back."""
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def __enter__(self):
        command = [require("initdb"), "--username=test", "--auth=trust", "--no-sync", "--no-locale"]
        self._folder = tempfile.mkdtemp(prefix="taskqueue-postgres-")
        if self._user:
            shutil.chown(self._folder, self._user)
        subprocess.run([*command, self._folder], user=self._user, cwd="/", check=True, capture_output=True)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)
