"""Stands between the clients and the brokers, and holds a request back when told to."""

import contextlib
import select
import socket
import struct
import threading
import time
from dataclasses import dataclass, field

from . import wire

PRODUCE, END_TXN = 0, 26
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


class Proxy:
    def __init__(
        self, routes: dict[wire.Address, wire.Address], stack: contextlib.ExitStack
    ) -> None:
        self.pace_s = 0.0
        """How long each EndTxn waits, which keeps the load light and transactions mostly open."""
        self.trap: Trap | None = None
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
            self.relay(client, upstream, broker)

    def relay(self, client: socket.socket, upstream: socket.socket, broker: wire.Address) -> None:
        """Returns, or raises OSError, when the connection is to end."""
        asked: float | None = None
        while asked is None or time.monotonic() < asked + PATIENCE_S:
            ready, _, _ = select.select([client, upstream], [], [], 1)
            if upstream in ready:
                if not (answer := upstream.recv(1 << 16)):
                    return
                client.sendall(answer)
                asked = None
            if client in ready:
                frame = wire.read_frame(lambda size: client.recv(size, socket.MSG_WAITALL))
                if not self.admit(frame, broker):
                    return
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
