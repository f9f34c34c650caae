"""A real rate-limited server: nginx with `limit_req` or `limit_conn`, on loopback."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from tests.support.programs import free_port, require

# Without a master process nginx never changes user, so root can read the temporary directory too.
_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
error_log error.log crit;
events {{ worker_connections 1000; }}
http {{
    access_log off;
    keepalive_requests {requests_per_connection};
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    {zone}
    server {{
        listen 127.0.0.1:{port} {protocol};
        location / {{ {location} }}
    }}
}}
"""
_PATIENCE = 10


def nginx(rate: int, burst: int, port: int | None = None) -> AbstractContextManager[str]:
    """Yield a URL that serves `rate` GETs a second, `burst` more at once, and answers the rest with 429."""
    zone = f"limit_req_zone $server_port zone=everyone:1m rate={rate}r/s; limit_req_status 429;"
    # `empty_gif` is a content handler and runs after the limit, where `return` would run before it.
    location = f"limit_req zone=everyone {f'burst={burst}' if burst else ''} nodelay; empty_gif;"
    return _running(zone, location, port)


def nginx_with_cap(cap: int, upstream: str) -> AbstractContextManager[str]:
    """Yield a URL that passes `cap` requests at once on to `upstream`, and answers the rest with 503."""
    zone = "limit_conn_zone $server_port zone=everyone:1m;"
    return _running(zone, f"limit_conn everyone {cap}; proxy_pass {upstream};", None)


def nginx_that_delays(rate: int, burst: int, upstream: str) -> AbstractContextManager[str]:
    """Yield a URL that passes `rate` requests a second on to `upstream`, and keeps `burst` more waiting."""
    zone = f"limit_req_zone $server_port zone=everyone:1m rate={rate}r/s;"
    return _running(zone, f"limit_req zone=everyone burst={burst}; proxy_pass {upstream};", None)


def nginx_with_http2(requests_per_connection: int) -> AbstractContextManager[str]:
    """Yield a URL that speaks HTTP/2 in the clear, and ends each connection after so many requests."""
    return _running("", "empty_gif;", None, "http2", requests_per_connection)


def nginx_with_files(folder: Path, has_versions: bool) -> AbstractContextManager[str]:
    no_versions = 'etag off; max_ranges 0; add_header Last-Modified "";'
    return _running("", f"root {folder}; sendfile on; {'' if has_versions else no_versions}", None)


@contextmanager
def _running(
    zone: str, location: str, port: int | None, protocol: str = "", requests_per_connection: int = 1_000_000
) -> Iterator[str]:
    program = require("nginx")
    with tempfile.TemporaryDirectory(prefix="taskqueue-nginx-") as name:
        home = Path(name)
        port = port or free_port()
        config = _CONFIG.format(
            zone=zone,
            location=location,
            port=port,
            protocol=protocol,
            requests_per_connection=requests_per_connection,
        )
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
