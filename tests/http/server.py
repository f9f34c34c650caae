"""A loopback server that answers from a script and records what it was sent."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ssl import SSLContext
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Answer:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b"{}"
    rest_after: threading.Event | None = None  # If given, the body's last byte waits for it.
    cut_after: int | None = None  # The connection is closed after so many bytes of the body.
    stalls: bool = False  # It is kept open instead, until the client gives up.


DROP = "close the connection without an answer"
HANG = "never answer"
CUT = "close the connection halfway through a 200's body"

Step = Answer | int | str | Callable[[Message], Answer | int]  # A function is given the headers.


@dataclass
class Endpoint:
    """Takes its steps in turn, then repeats the last."""

    url: str
    steps: tuple[Step, ...]
    methods: list[str] = field(default_factory=list)
    bodies: list[bytes] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)  # A proxy is given whole URLs.
    headers: list[Message] = field(default_factory=list)
    ports: list[int] = field(default_factory=list)  # The client's, which tell its connections apart.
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
        self.tunnels: list[str] = []
        self.tunnels_to_refuse = 0
        self.connections: dict[int, socket.socket] = {}  # By the client's port.
        self.lock = threading.Lock()

    def script(self, *steps: Step) -> Endpoint:
        endpoint = Endpoint(f"{self.url}/{len(self.endpoints)}", steps)
        self.endpoints.append(endpoint)
        return endpoint

    def hang_up(self, port: int) -> None:
        self.connections[port].shutdown(socket.SHUT_RDWR)

    def redirect(self, status: int, url: str) -> Endpoint:
        return self.script(Answer(status, {"Location": url}))


@contextmanager
def serving(tls: SSLContext | None = None) -> Iterator[Server]:
    with Server(tls) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def _relay(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        self.server.connections[self.client_address[1]] = self.connection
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
            endpoint.headers.append(self.headers)
            endpoint.ports.append(self.client_address[1])
            step = step(self.headers) if callable(step) else step
        endpoint.arrived.release()
        if step == CUT:
            self._send(Answer(200, cut_after=1))
        elif isinstance(step, str):
            self._hang_up(after_client=step == HANG)
        else:
            self._send(Answer(step) if isinstance(step, int) else step)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def do_CONNECT(self) -> None:
        self.server.tunnels.append(self.path)
        self.close_connection = True
        if self.server.tunnels_to_refuse:
            self.server.tunnels_to_refuse -= 1
            self._send(Answer(503))
            return
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as target:
            self.send_response_only(200)
            self.end_headers()
            threading.Thread(target=_relay, args=(target, self.connection), daemon=True).start()
            _relay(self.connection, target)

    def _hang_up(self, after_client: bool) -> None:
        self.close_connection = True
        if after_client:
            self.rfile.read()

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
        is_chunked = "Transfer-Encoding" in answer.headers
        if is_chunked:
            del usual["Content-Length"]
        for name, value in (usual | answer.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if answer.cut_after is not None:
            start = answer.body[: answer.cut_after]
            self.wfile.write(b"%x\r\n%s\r\n" % (len(start), start) if is_chunked and start else start)
            self._hang_up(after_client=answer.stalls)
        elif is_chunked:
            self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(answer.body), answer.body))
        elif answer.rest_after is None:
            self.wfile.write(answer.body)
        else:
            self.wfile.write(answer.body[:-1])
            answer.rest_after.wait(60)
            self.wfile.write(answer.body[-1:])
