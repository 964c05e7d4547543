"""Brokers that outlive one run of the generator, and what can be seen of them from outside."""

import contextlib
import shutil
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from chaos import wire
from chaos.cluster import Cluster
from launcher.node import Node, Settings, hayase_command
from launcher.system import HOST, Failure, free_port

from .host import MIB
from .session import Session
from .tls import Tls

START_PATIENCE_S = 300


def sockets_on(port: int) -> list[tuple[str, str]]:
    """The state, in the kernel's code, and the inode of each TCP socket with this local port."""
    texts = (file.read_text() for file in Path("/proc/net").glob("tcp*"))
    rows = (line.split() for text in texts for line in text.splitlines())
    return [(row[3], row[9]) for row in rows if row[1].endswith(f":{port:04X}")]


def listens(pid: int, port: int) -> bool:
    wanted = {f"socket:[{inode}]" for state, inode in sockets_on(port) if state == "0A"}
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if str(descriptor.readlink()) in wanted:
                return True
    return False


def serves(address: wire.Address, least: int = 1) -> bool:
    """Whether a Metadata request gets an answer that names at least so many brokers."""
    with contextlib.suppress(OSError):
        answer = wire.call(address, 3, 7, struct.pack(">i?", 0, False))
        _throttle_ms, brokers = answer.number(4), answer.number(4)
        return brokers >= least
    return False


def connect(address: wire.Address) -> socket.socket:
    """A connection that has had one request answered, and so has been given to a shard."""
    connection = socket.create_connection(address, 30)
    api_versions = struct.pack(">hhih", 18, 0, 1, -1)
    connection.sendall(len(api_versions).to_bytes(4) + api_versions)
    with connection.makefile("rb") as stream:
        if not stream.read(int.from_bytes(stream.read(4))):
            raise Failure("the broker closed a new connection")
    return connection


class Brokers(Cluster):
    """One broker or a cluster, with no commands yet. Leaving a `with` kills and deletes it.

    With `tls` the load goes to a second listener, and the suite's own requests stay plain. A third
    one then takes SASL logins.
    """

    def __init__(self, session: Session, name: str, count: int, tls: Tls | None = None) -> None:
        ids = range(1, count + 1)
        nodes = [Node(id, (HOST, free_port()), session.out / f"{name}-{id}.log") for id in ids]
        super().__init__(session.binary, nodes)
        self.session, self.name, self.home = session, name, session.data / name
        self.controller_ports = {id: free_port() for id in ids}
        self.voters = ",".join(f"{id}@{HOST}:{port}" for id, port in self.controller_ports.items())
        self.tls = tls
        self.tls_ports = {id: free_port() for id in ids} if tls else {}
        self.sasl_ports = {id: free_port() for id in ids} if tls else {}

    def listener_settings(self, node: Node, *others: str) -> Settings:
        listeners = ["PLAINTEXT://{}:{}".format(*node.address), *others]
        if self.tls:
            listeners.append(f"SSL://{HOST}:{self.tls_ports[node.id]}")
            listeners.append(f"SASL_PLAINTEXT://{HOST}:{self.sasl_ports[node.id]}")
        own = {"listeners": ",".join(listeners), "broker.rack": f"rack-{node.id}"}
        return {**own, **(self.tls.broker_settings if self.tls else {})}

    def __enter__(self) -> "Brokers":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        # Where freeing a file waits for the disk, thousands of partitions take minutes in turn.
        with ThreadPoolExecutor(32) as pool:
            for folder in self.home.glob("*/data/*/"):
                pool.submit(shutil.rmtree, folder)
        shutil.rmtree(self.home, ignore_errors=True)
        self.session.sync()

    def data_dir(self, node: Node) -> Path:
        return self.home / str(node.id) / "data"

    def launch(self) -> float:
        """Starts them all, and returns the seconds until each had served a request."""
        began = time.monotonic()
        for node in self.nodes:
            node.start()
        for node in self.nodes:
            while not serves(node.address):
                node.check_alive()
                if (waited := time.monotonic() - began) > START_PATIENCE_S:
                    raise Failure(f"{node} did not start; see {node.log}")
                time.sleep(min(0.001 + waited / 100, 0.01))
        seconds = time.monotonic() - began
        for node, pid in zip(self.nodes, self.pids(), strict=True):
            if not listens(pid, node.address[1]):
                raise Failure(f"another process has the port of {node}, {node.address[1]}")
        return seconds

    def wait_until_all_serve(self) -> None:
        """Until each knows of all the others."""
        for node in self.nodes:
            self.wait_for("all brokers", partial(serves, node.address, len(self.nodes)))

    def settle(self) -> None:
        """A topic's files go after the answer. That must not fall into the next run."""
        folders = "*/data/hayase-bench-*"
        self.wait_for("a topic's deletion", lambda: not any(self.home.glob(folders)))

    def pids(self) -> list[int]:
        return [node.process.pid for node in self.nodes if node.process]

    def flags(self) -> list[str]:
        """Those that point the generator at these brokers."""
        secure = ",".join(f"{HOST}:{port}" for port in self.tls_ports.values())
        return [
            f"--bootstrap-server={secure or self.bootstrap}",
            *([f"--command-config={self.tls.client_file}"] if self.tls else []),
            *(f"--broker-pid={pid}" for pid in self.pids()),
            *(f"--broker-data-dir={self.data_dir(node)}" for node in self.nodes),
        ]

    def cpu_seconds(self) -> list[float]:
        # Linux's id for the clock that counts a process's CPU time in nanoseconds.
        return [time.clock_gettime(~pid << 3 | 2) for pid in self.pids()]

    def idle_cpu_percent(self, seconds: float) -> float:
        """Of one core, for the busiest of the brokers."""
        before = self.cpu_seconds()
        time.sleep(seconds)
        after = self.cpu_seconds()
        return max(end - start for start, end in zip(before, after, strict=True)) / seconds * 100

    def proc(self, name: str) -> Path:
        return Path(f"/proc/{self.pids()[0]}/{name}")

    def proc_number(self, name: str, field: str) -> int:
        fields = dict(line.split(":", 1) for line in self.proc(name).read_text().splitlines())
        return int(fields[field].split()[0])

    def rss_mib(self) -> float:
        return self.proc_number("status", "VmRSS") * 1024 / MIB

    def open_files(self) -> int:
        return sum(1 for _ in self.proc("fd").iterdir())

    @contextlib.contextmanager
    def connections(self, count: int) -> Iterator[list[socket.socket]]:
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(connect(self.nodes[0].address)) for _ in range(count)]


def hayase(
    session: Session,
    name: str,
    count: int = 1,
    cores: Sequence[int] = (),
    open_files: int | None = None,
    tls: Tls | None = None,
    binary: Path | None = None,
    settings: Settings | None = None,
) -> Brokers:
    """With defaults but for `settings`, on the broker's core unless `cores` names others."""
    brokers = Brokers(session, name, count, tls)
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cores or [session.broker_core]))]
    limited = ["prlimit", f"--nofile={open_files}"] if open_files else []
    voters = {"controller.quorum.voters": brokers.voters} if count > 1 else {}
    for node in brokers.nodes:
        own = {"node.id": node.id, **voters, **brokers.listener_settings(node), **(settings or {})}
        data = brokers.data_dir(node)
        serve = hayase_command(binary or session.binary, node.address, data, own)
        node.command = [*pinned, *limited, *serve]
    return brokers
