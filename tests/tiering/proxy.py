"""Stands between brokers and the S3 server, to delay, refuse, cut or falsify what passes."""

import contextlib
import enum
import http.client
import re
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

from launcher.node import Address
from launcher.system import DEADLINE_S

DELAY_S = 0.3


class Fault(enum.Enum):
    DELAY = "answers late"
    HANG = "does not answer"
    BUSY = "answers 503"
    FORBID = "answers 403"
    FULL = "is full"
    CUT = "cuts its responses"
    DROP = "acknowledges writes and drops them"
    FLIP_WRITES = "changes a byte of what it stores"
    FLIP_READS = "changes a byte of what it sends"


REFUSALS = {
    Fault.BUSY: (503, "SlowDown"),
    Fault.FORBID: (403, "SignatureDoesNotMatch"),
    Fault.FULL: (507, "StorageFull"),
}
# The requests that a fault can apply to, if not all. A read of an object has no query.
SCOPES = {
    Fault.FULL: "PUT ",
    Fault.DROP: "PUT ",
    Fault.FLIP_WRITES: "PUT ",
    Fault.FLIP_READS: "GET [^?]*$",
}


@dataclass
class Rule:
    fault: Fault
    pattern: str
    """Is searched for in "METHOD PATH?QUERY"."""
    hits: list[str] = field(default_factory=list)
    lifted: threading.Event = field(default_factory=threading.Event)

    def applies_to(self, line: str) -> bool:
        return bool(re.match(SCOPES.get(self.fault, ""), line) and re.search(self.pattern, line))


def flipped(data: bytes) -> bytes:
    middle = len(data) // 2
    return data and data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


class Proxy:
    def __init__(
        self, listener: socket.socket, store: Address, stack: contextlib.ExitStack
    ) -> None:
        self.store = store
        self.port: int = listener.getsockname()[1]
        self.rule: Rule | None = None
        stack.enter_context(listener)
        stack.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self.accept, args=(listener,), daemon=True).start()

    def accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self.serve, args=listener.accept(), daemon=True).start()

    def serve(self, client: socket.socket, address: Address) -> None:
        upstream = http.client.HTTPConnection(*self.store, timeout=DEADLINE_S)
        with contextlib.suppress(OSError), client, contextlib.closing(upstream):
            Relay(self, upstream, client, address)

    @contextlib.contextmanager
    def failing(self, fault: Fault, pattern: str = "") -> Iterator[Rule]:
        """A request that hangs is dropped at the end, and never reaches the store."""
        self.rule = rule = Rule(fault, pattern)
        try:
            yield rule
        finally:
            self.rule = None
            rule.lifted.set()


class Relay(BaseHTTPRequestHandler):
    """Serves one connection. It passes the Host header on, so that signatures stay valid."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(
        self,
        proxy: Proxy,
        upstream: http.client.HTTPConnection,
        client: socket.socket,
        address: Address,
    ) -> None:
        self.proxy, self.upstream = proxy, upstream
        super().__init__(client, address, None)  # type: ignore[arg-type]

    def relay(self) -> None:
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            raise ConnectionResetError
        rule, line, fault = self.proxy.rule, f"{self.command} {self.path}", None
        if rule and rule.applies_to(line):
            rule.hits.append(line)
            fault = rule.fault
            if fault is Fault.DELAY:
                rule.lifted.wait(DELAY_S)
            elif fault is Fault.HANG:
                rule.lifted.wait()
                raise ConnectionResetError
        if fault in REFUSALS:
            self.refuse(*REFUSALS[fault])
        elif fault is Fault.DROP:
            self.answer(200, {"ETag": f'"{"0" * 32}"'}, b"")
        else:
            self.forward(flipped(body) if fault is Fault.FLIP_WRITES else body, fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def refuse(self, status: int, code: str) -> None:
        """Like Amazon's, the error repeats the access key and the signature."""
        echo = f"<Authorization>{self.headers['Authorization']}</Authorization>"
        self.answer(status, {}, f"<Error><Code>{code}</Code>{echo}</Error>".encode())

    def forward(self, body: bytes, fault: Fault | None) -> None:
        self.upstream.request(self.command, self.path, body or None, dict(self.headers))
        response = self.upstream.getresponse()
        headers, content = dict(response.getheaders()), response.read()
        headers.pop("Transfer-Encoding", None)
        if fault is Fault.FLIP_READS and response.status < 300:
            content = flipped(content)
        if fault is not Fault.CUT:
            return self.answer(response.status, headers, content)
        # The store has done what it was asked, and the broker does not learn that.
        if content:
            headers["Content-Length"] = str(len(content))
            self.answer(response.status, headers, content[: len(content) // 2])
        raise ConnectionResetError

    def answer(self, status: int, headers: dict[str, str], content: bytes) -> None:
        self.send_response_only(status)
        for name, value in ({"Content-Length": str(len(content))} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)
