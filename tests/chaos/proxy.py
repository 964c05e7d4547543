"""Stands between the clients and the brokers, to hold a request back or to take notes."""

import contextlib
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from . import wire
from .machine import CLIENTS
from .stage import BROKER_PORT, Machine, Stage

PRODUCE, END_TXN = 0, 26
PROXIED_PORT = 9094
# Kafka's copier waits 30 s for a broker that is paused or cut off, and has no option for that.
PATIENCE_S = 5


@dataclass
class Trap:
    """Catches one request. Its connection hangs until `cut` is set, and then ends."""

    client_id: str
    api: int
    caught: tuple[wire.Address, bytes] | None = None
    cut: threading.Event = field(default_factory=threading.Event)

    def deliver(self) -> None:
        """The request reaches its broker at last, and its sender never learns the answer."""
        assert self.caught
        # The broker may take its time over the answer.
        with contextlib.suppress(TimeoutError):
            wire.exchange(*self.caught)


def receive_frame(end: socket.socket) -> bytes:
    def read(size: int) -> bytes:
        data = b""
        while len(data) < size and (more := end.recv(size - len(data))):
            data += more
        return data

    return wire.read_frame(read)


class Tap:
    """Sees each frame of one connection before it is passed on, and the end before the broker."""

    def request(self, frame: bytes) -> None: ...

    def response(self, frame: bytes) -> None: ...

    def close(self) -> None: ...


class Proxy:
    def __init__(
        self, routes: dict[wire.Address, wire.Address], stack: contextlib.ExitStack
    ) -> None:
        self.pace_s = 0.0
        """How long each EndTxn waits, which keeps the load light and transactions mostly open."""
        self.trap: Trap | None = None
        self.new_tap: Callable[[wire.Address], Tap] = lambda _: Tap()
        self.lock = threading.Lock()
        for front, broker in routes.items():
            listener = stack.enter_context(socket.create_server(front))
            stack.callback(listener.shutdown, socket.SHUT_RDWR)
            threading.Thread(target=self.accept, args=(listener, broker), daemon=True).start()

    def accept(self, listener: socket.socket, broker: wire.Address) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = listener.accept()
                threading.Thread(target=self.serve, args=(client, broker), daemon=True).start()

    def serve(self, client: socket.socket, broker: wire.Address) -> None:
        with contextlib.suppress(OSError), client, socket.create_connection(broker, 1) as upstream:
            upstream.settimeout(PATIENCE_S)
            # What has not reached the broker when the connection ends must not come late by itself.
            upstream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            for end in (client, upstream):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with contextlib.closing(self.new_tap(broker)) as tap:
                self.relay(client, upstream, broker, tap)

    def relay(
        self, client: socket.socket, upstream: socket.socket, broker: wire.Address, tap: Tap
    ) -> None:
        """Returns, or raises OSError, when the connection is to end."""
        asked: float | None = None
        while asked is None or time.monotonic() < asked + PATIENCE_S:
            ready, _, _ = select.select([client, upstream], [], [], 1)
            if upstream in ready:
                tap.response(answer := receive_frame(upstream))
                client.sendall(answer)
                asked = None
            if client in ready:
                frame = receive_frame(client)
                if not self.admit(frame, broker):
                    return
                tap.request(frame)
                upstream.sendall(frame)
                asked = asked or time.monotonic()

    def admit(self, frame: bytes, broker: wire.Address) -> bool:
        header = wire.Reader(frame[4:])
        api, _version_and_id, client_id = header.number(2), header.take(6), header.string()
        with self.lock:
            trap = self.trap
            if trap and (trap.client_id, trap.api) == (client_id, api):
                self.trap, trap.caught = None, (broker, frame)
            else:
                trap = None
        if trap:
            trap.cut.wait()
        elif api == END_TXN:
            time.sleep(self.pace_s)
        return trap is None


class ProxiedStage(Stage):
    """Its brokers have a second listener, which they advertise at the proxy's address."""

    def front(self, node: Machine) -> wire.Address:
        return CLIENTS, 9000 + node.id

    def settings(self, node: Machine) -> dict[str, str]:
        direct = f"DIRECT://{node.network.host}:{BROKER_PORT}"
        return super().settings(node) | {
            "listeners": f"{direct},PROXIED://{node.network.host}:{PROXIED_PORT}",
            "advertised.listeners": "{},PROXIED://{}:{}".format(direct, *self.front(node)),
            "listener.security.protocol.map": "DIRECT:PLAINTEXT,PROXIED:PLAINTEXT",
            "inter.broker.listener.name": "DIRECT",
        }

    def start_load(self) -> None:
        super().start_load()
        routes = {self.front(node): (node.network.host, PROXIED_PORT) for node in self.nodes}
        self.proxy = Proxy(routes, self.stack)
        self.proxied_bootstrap = ",".join("{}:{}".format(*front) for front in routes)
