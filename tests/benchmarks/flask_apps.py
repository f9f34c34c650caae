"""Two small Flask applications, and gunicorn to serve them on loopback."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.request import urlopen

from tests.support.scripts import ROOT


def new_app(seconds):
    from flask import Flask

    app = Flask(__name__)
    app.add_url_rule("/", "work", lambda: time.sleep(seconds) or "done")
    app.add_url_rule("/ready", "ready", lambda: "ready")
    return app


def limited_app(limit):
    from flask import request
    from flask_limiter import Limiter

    app = new_app(0)
    app.limiter = Limiter(
        lambda: request.path, app=app, default_limits=[limit], headers_enabled=True, storage_uri="memory://"
    )
    return app


@contextmanager
def gunicorn(factory, *options, module=__name__):
    """Yields the URL of the application that `factory`, a call written as text, makes."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}/", listener.fileno()
        command = [sys.executable, "-m", "gunicorn", f"--bind=fd://{fd}", "--log-level=error", "--preload"]
        with subprocess.Popen(
            [*command, *options, f"{module}:{factory}"], cwd=ROOT, pass_fds=[fd]
        ) as process:
            try:
                urlopen(url + "ready", timeout=60).close()
                yield url
            finally:
                process.terminate()
