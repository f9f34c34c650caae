"""A loopback server that answers from a script and records what it was sent."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ssl import SSLContext
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Answer:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b"{}"
    rest_after: threading.Event | None = None  # If given, the body's last byte waits for it.


DROP = "close the connection without an answer"
HANG = "never answer"
CUT = "close the connection halfway through a 200's body"

Step = Answer | int | str


@dataclass
class Endpoint:
    """Takes its steps in turn, then repeats the last."""

    url: str
    steps: tuple[Step, ...]
    methods: list[str] = field(default_factory=list)
    bodies: list[bytes] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)  # A proxy is given whole URLs.
    arrived: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))

    @property
    def hits(self) -> int:
        return len(self.methods)


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, tls: SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.endpoints: list[Endpoint] = []
        self.lock = threading.Lock()

    def script(self, *steps: Step) -> Endpoint:
        endpoint = Endpoint(f"{self.url}/{len(self.endpoints)}", steps)
        self.endpoints.append(endpoint)
        return endpoint

    def redirect(self, status: int, url: str) -> Endpoint:
        return self.script(Answer(status, {"Location": url}))


@contextmanager
def serving(tls: SSLContext | None = None) -> Iterator[Server]:
    with Server(tls) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        pass

    def do_GET(self) -> None:
        endpoint = self.server.endpoints[int(urlsplit(self.path).path.split("/")[1])]
        body = self._read_body()
        with self.server.lock:
            step = endpoint.steps[min(endpoint.hits, len(endpoint.steps) - 1)]
            endpoint.methods.append(self.command)
            endpoint.bodies.append(body)
            endpoint.targets.append(self.path)
        endpoint.arrived.release()
        if isinstance(step, str):
            self.close_connection = True
            if step == HANG:
                self.rfile.read()  # Until the client gives up.
            elif step == CUT:
                self._send(Answer(200, {"Content-Length": "1000"}))
        else:
            self._send(Answer(step) if isinstance(step, int) else step)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def _read_body(self) -> bytes:
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline() or b"0", 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _send(self, answer: Answer) -> None:
        self.send_response_only(answer.status)
        usual = {"Content-Type": "application/json", "Content-Length": str(len(answer.body))}
        for name, value in (usual | answer.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if answer.rest_after is None:
            self.wfile.write(answer.body)
        else:
            self.wfile.write(answer.body[:-1])
            answer.rest_after.wait(60)
            self.wfile.write(answer.body[-1:])
