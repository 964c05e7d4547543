"""The runs in which two idempotent producers write numbered records, and a consumer reads along."""

import functools
from collections.abc import Iterator

from launcher.system import now_ms

from .check import check_partition
from .load import PARTITIONS, TOPIC, Driver, History, java_driver
from .stage import Machine, Stage

GROUP = "readers"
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
    f"group.id={GROUP}",
    "auto.offset.reset=earliest",
    "session.timeout.ms=10000",
    "heartbeat.interval.ms=1000",
]


class Writers(Stage):
    topic = TOPIC
    commit_interval_ms = 200

    def java_connection(self) -> tuple[str, list[str]]:
        """The bootstrap servers of Java's producer and consumer, and the settings to log in."""
        return self.cluster.bootstrap, []

    def start_load(self) -> None:
        super().start_load()
        self.create_topic(TOPIC, PARTITIONS)
        bootstrap, login = self.java_connection()
        shared = self.home, self.options.interval_ms
        settings = [*JAVA_SETTINGS, *login, f"auto.commit.interval.ms={self.commit_interval_ms}"]
        self.reader = Driver("java", java_driver(), bootstrap, *shared, settings)
        self.stack.callback(self.reader.kill)
        self.cluster.wait_for("the first read", lambda: any(self.reader.poll().reads))
        writer = self.options.binaries / "examples/chaos-writer"
        self.drivers = [Driver("rust", [writer], self.cluster.bootstrap, *shared), self.reader]
        self.stack.callback(self.drivers[0].kill)

    def wait_for_writes(self) -> None:
        """Until both clients have a new record acknowledged by every partition."""
        since_ms = now_ms()
        super().wait_for_writes()
        for driver in self.drivers:
            self.cluster.wait_for(
                f"every partition to acknowledge a write of {driver.history.name}",
                functools.partial(driver.has_written_since, since_ms),
            )

    def acknowledged(self) -> int:
        return super().acknowledged() + sum(driver.history.count() for driver in self.drivers)

    def finish(self) -> None:
        for driver in self.drivers:
            driver.stop_writing()
        for driver in self.drivers:
            self.cluster.wait_for("the outcome of every send", driver.is_done)
        self.wait_for_reads()
        super().finish()
        self.cluster.wait_until_whole()

    def wait_for_reads(self) -> None:
        super().wait_for_reads()
        histories = [driver.poll() for driver in self.drivers]
        ends = [
            max(ack.offset for history in histories for ack in history.acks[partition])
            for partition in range(PARTITIONS)
        ]

        def has_read_all() -> bool:
            reads = zip(self.reader.poll().reads, ends, strict=True)
            return all(read and read[-1][0] >= end for read, end in reads)

        self.cluster.wait_for("the consumer to reach the end", has_read_all)

    def broken_promises(self) -> Iterator[str]:
        yield from super().broken_promises()
        histories = [driver.history for driver in self.drivers]
        yield from (f"failed send: {h.name} {why}" for h in histories for why in h.failures)
        for partition in range(PARTITIONS):
            found = self.check(partition, histories)
            yield from (f"{fault} (partition {partition})" for fault in found)

    def check(self, partition: int, histories: list[History]) -> list[str]:
        return check_partition(partition, self.stored(TOPIC, partition), histories)


class UnsyncedWriters(Writers):
    """The topic opts out of syncs, by the brokers' default."""

    # Each commit syncs the partitions that it names.
    commit_interval_ms = 3000

    def settings(self, node: Machine) -> dict[str, str]:
        return super().settings(node) | {"log.flush.interval.messages": str(2**63 - 1)}
