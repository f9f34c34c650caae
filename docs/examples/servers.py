"""Small servers on loopback, for the examples to talk to. Nothing here uses the queue."""

import os
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

os.environ["no_proxy"] = "127.0.0.1"


@contextmanager
def serve(answer):
    """Yields the URL of a server that replies with `answer(path, body) -> (status, body, headers)`."""

    class Handler(BaseHTTPRequestHandler):
        def handle(self):
            with suppress(ConnectionError):  # The client has gone.
                super().handle()

        def reply(self):
            sent = self.rfile.read(length := int(self.headers["Content-Length"] or 0))
            if len(sent) < length:
                raise ConnectionError
            status, body, headers = answer(self.path, sent)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = do_PUT = reply

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Bucket:
    """A server's limit: `rate` a second, and up to `burst` at once."""

    def __init__(self, rate, burst):
        self.rate, self.burst = rate, burst
        self.spent = self.refusals = 0
        self._level, self._updated, self._lock = burst, time.monotonic(), threading.Lock()

    def take(self, amount=1):
        with self._lock:
            now = time.monotonic()
            self._level = min(self.burst, self._level + (now - self._updated) * self.rate)
            self._updated = now
            if self._level < amount:
                self.refusals += 1
                return False
            self._level -= amount
            self.spent += amount
            return True


def limited(bucket, latency):
    def answer(path, _):
        allowed = bucket.take()
        time.sleep(latency)
        return (200, path.encode(), {}) if allowed else (429, b"slow down", {})

    return answer
