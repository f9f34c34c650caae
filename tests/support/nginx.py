"""A real rate-limited server: nginx with `limit_req`, on loopback."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.programs import free_port, require

# Without a master process nginx never changes user, so root can read the temporary directory too.
# `empty_gif` is a content handler and runs after the limit, where `return` would run before it.
_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
error_log error.log crit;
events {{ worker_connections 1000; }}
http {{
    access_log off;
    keepalive_requests 1000000;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    limit_req_zone $server_port zone=everyone:1m rate={rate}r/s;
    limit_req_status 429;
    server {{
        listen 127.0.0.1:{port};
        location / {{
            limit_req zone=everyone {burst} nodelay;
            empty_gif;
        }}
    }}
}}
"""
_PATIENCE = 10


@contextmanager
def nginx(rate: int, burst: int, port: int | None = None) -> Iterator[str]:
    """Yield a URL that serves `rate` GETs a second, `burst` more at once, and answers the rest with 429."""
    program = require("nginx")
    with tempfile.TemporaryDirectory(prefix="taskqueue-nginx-") as name:
        home = Path(name)
        port = port or free_port()
        config = _CONFIG.format(rate=rate, port=port, burst=f"burst={burst}" if burst else "")
        (home / "nginx.conf").write_text(config)
        command = [str(program), "-p", name, "-c", "nginx.conf", "-e", "error.log"]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
            try:
                _wait_until_listening(process, home)
                yield f"http://127.0.0.1:{port}/"
            finally:
                process.kill()


def _wait_until_listening(process: subprocess.Popen[bytes], home: Path) -> None:
    # nginx writes its pid once it listens. A connection could reach someone else who took the port first.
    deadline = time.monotonic() + _PATIENCE
    while not (home / "nginx.pid").exists():
        if process.poll() is not None or time.monotonic() > deadline:
            log = home / "error.log"
            raise RuntimeError(f"nginx did not start: {log.read_text() if log.exists() else 'no log'}")
        time.sleep(0.01)
