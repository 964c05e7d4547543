"""One run's cluster, machines and load, from their start to the verdict."""

import contextlib
import functools
import random
import shutil
import time
from collections import Counter
from pathlib import Path

from .check import check_partition, stored_bytes
from .cluster import Cluster, Node, serve_command
from .load import PARTITIONS, TOPIC, Driver, java_driver
from .machine import Network, Volume
from .system import Failure, now_ms

BROKER_PORT, QUORUM_PORT = 9092, 9093
BROKER_SETTINGS = {
    # These two only save time.
    "offsets.topic.num.partitions": "3",
    "group.initial.rebalance.delay.ms": "0",
}
# Requests time out within a fault and are sent again. No record is ever given up.
JAVA_SETTINGS = [
    "acks=all",
    "enable.idempotence=true",
    "request.timeout.ms=1500",
    "delivery.timeout.ms=600000",
    "max.block.ms=600000",
    "retry.backoff.max.ms=200",
    "reconnect.backoff.max.ms=200",
    "socket.connection.setup.timeout.ms=500",
    "socket.connection.setup.timeout.max.ms=1000",
    "group.id=readers",
    "auto.offset.reset=earliest",
    "auto.commit.interval.ms=200",
    "session.timeout.ms=10000",
    "heartbeat.interval.ms=1000",
]


class Machine(Node):
    def __init__(self, id: int, home: Path, stack: contextlib.ExitStack) -> None:
        self.network = Network(id, stack)
        self.volume = Volume(home / f"volume-{id}", stack)
        super().__init__(id, (self.network.host, BROKER_PORT), home / f"node-{id}.log")
        stack.callback(self.kill)


class Stage:
    def __init__(
        self, hayase: Path, home: Path, settings: dict[str, str], stack: contextlib.ExitStack
    ) -> None:
        self.home, self.stack = home, stack
        self.settings = BROKER_SETTINGS | settings
        self.nodes = [Machine(id, home, stack) for id in (1, 2, 3)]
        self.cluster = Cluster(hayase, self.nodes)
        self.drivers: list[Driver] = []
        self.random = random.Random(0)

    def configure(self, is_lone: bool) -> None:
        voters = ",".join(f"{node.id}@{node.network.host}:{QUORUM_PORT}" for node in self.nodes)
        settings = self.settings | ({} if is_lone else {"controller.quorum.voters": voters})
        for node in self.nodes:
            serve = serve_command(self.cluster.hayase, node, node.volume.data, settings)
            node.command = [*node.network.enter, *serve]

    def start(self, writer: Path, interval_ms: int, is_lone: bool) -> None:
        self.configure(is_lone)
        self.cluster.start(self.nodes[:1] if is_lone else self.nodes)
        # Segments roll often, so that faults meet rolls, and truncations cross them.
        self.cluster.create_topic(TOPIC, PARTITIONS, "segment.ms=10000")
        shared = self.cluster.bootstrap, self.home, interval_ms
        self.reader = Driver("java", java_driver(), *shared, JAVA_SETTINGS)
        self.stack.callback(self.reader.kill)
        self.cluster.wait_for("the first read", lambda: any(self.reader.poll().reads))
        self.drivers = [Driver("rust", [writer], *shared), self.reader]
        self.stack.callback(self.drivers[0].kill)
        self.settle()

    def wait_for_writes(self) -> None:
        """Until both clients have a new record acknowledged by every partition."""
        since_ms = now_ms()
        for driver in self.drivers:
            self.cluster.wait_for(
                f"every partition to acknowledge a write of {driver.history.name}",
                functools.partial(driver.has_written_since, since_ms),
            )

    def settle(self) -> None:
        self.cluster.wait_until_whole()
        self.wait_for_writes()

    def linger(self, most_s: float) -> None:
        time.sleep(self.random.uniform(0, most_s))

    def acknowledged(self) -> int:
        return sum(driver.history.count() for driver in self.drivers)

    def finish(self) -> None:
        """Stops the load and the brokers."""
        for driver in self.drivers:
            driver.stop_writing()
        for driver in self.drivers:
            self.cluster.wait_for("the outcome of every send", driver.is_done)
        ends = [max(d.history.acks[p][-1].offset for d in self.drivers) for p in range(PARTITIONS)]

        def has_read_all() -> bool:
            reads = zip(self.reader.poll().reads, ends, strict=True)
            return all(read and read[-1][0] >= end for read, end in reads)

        self.cluster.wait_for("the consumer to reach the end", has_read_all)
        self.cluster.wait_until_whole()
        self.cluster.kill()

    def verdict(self) -> Counter[str]:
        """Prints the first few of each kind of broken promise, and counts them all."""
        histories = [driver.history for driver in self.drivers]
        faults = [f"failed send: {h.name} {why}" for h in histories for why in h.failures]
        for node in self.nodes:
            lines = node.log.read_text(errors="replace").splitlines()
            faults += [f"panic: {node}: {line}" for line in lines if "panicked at" in line]
        for partition in range(PARTITIONS):
            logs = [stored_bytes(n.volume.data / f"{TOPIC}-{partition}") for n in self.nodes]
            found = check_partition(partition, logs, histories)
            faults += [f"{fault} (partition {partition})" for fault in found]
        kinds: Counter[str] = Counter()
        for fault in faults:
            kinds[kind := fault.split(":")[0]] += 1
            if kinds[kind] <= 5:
                print(f"  {fault}")
        return kinds

    def keep_evidence(self, failure: Failure) -> None:
        (self.home / "failure.txt").write_text(f"{failure}\n{self.cluster.describe()}\n")
        self.cluster.kill()
        for node in self.nodes:
            with contextlib.suppress(OSError):
                shutil.copytree(node.volume.data, self.home / f"data-{node.id}")
