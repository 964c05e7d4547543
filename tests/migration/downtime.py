"""Measures the time from the end of a server's stop until every partition acknowledges a write.

It runs on one node with default settings and a warm page cache.
"""

import dataclasses
import os
import resource
import shutil
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from chaos import wire
from launcher.system import Failure

from .admin import Admin, Writer
from .deployment import Deployment, Layout, Programs
from .migrate import Migration

# Kafka's own start script gives it this heap, and the JVM's full compiler.
JVM_OPTIONS = ["-Xms1g", "-Xmx1g", "-XX:+UseG1GC"]
TOPIC_PARTITIONS = 500
RECORD_BYTES = 1024
RECORDS_PER_FLUSH = 32 * 1024
WITHIN_S = 900
SPARE_FILES = 1000


class Size(NamedTuple):
    partitions: int
    mebibytes: int


def sizes(partitions: int, mebibytes: int) -> list[Size]:
    """The first has one record in each partition."""
    few = max(1, partitions // 100)
    return [Size(partitions, 0), Size(few, mebibytes), Size(few, 10 * mebibytes)]


class Measurement:
    def __init__(self, programs: Programs, size: Size, home: Path) -> None:
        layout = Layout(brokers=1, log_dirs=1, has_dynamic_quorum=True)
        self.deployment = Deployment(programs, layout, {}, home)
        self.cluster, self.server = self.deployment.cluster, self.deployment.brokers[0]
        self.size = size
        places = (divmod(number, TOPIC_PARTITIONS) for number in range(size.partitions))
        self.partitions = [(f"topic-{topic}", index) for topic, index in places]
        self.end_offset = 0

    def wait_until_answering(self) -> None:
        # ApiVersions, since the metadata of many partitions takes a while to send and to parse.
        self.cluster.wait_for(
            "an answer", lambda: wire.call(self.server.address, 18, 0, b""), WITHIN_S
        )

    def fill(self) -> None:
        self.deployment.format()
        self.deployment.launch(is_kafka=True)
        self.wait_until_answering()
        admin = Admin(self.cluster.bootstrap)
        for topic, count in Counter(topic for topic, _ in self.partitions).items():
            admin.create_topic(topic, count, 1, {})
        total = (self.size.mebibytes << 20) // RECORD_BYTES
        self.write(max(1, total // self.size.partitions), is_idempotent=True)

    def write(self, records: int, is_idempotent: bool) -> None:
        """That many to each partition. Their offsets show that no earlier record is missing."""
        settings = {"enable.idempotence": is_idempotent, "message.timeout.ms": WITHIN_S * 1000}
        settings |= {"socket.timeout.ms": 300_000, "queue.buffering.max.messages": 0}
        settings |= {"topic.metadata.propagation.max.ms": WITHIN_S * 1000, "batch.size": 16384}
        writer, value = Writer(self.cluster.bootstrap, settings), os.urandom(RECORD_BYTES)
        writer.producer.list_topics(timeout=WITHIN_S)
        unflushed = 0
        for topic, index in self.partitions:
            for _ in range(records):
                writer.producer.produce(topic, value, partition=index)
                if (unflushed := unflushed + 1) == RECORDS_PER_FLUSH:
                    writer.flush(WITHIN_S)
                    unflushed = 0
        writer.flush(WITHIN_S)
        self.end_offset += records
        for partition in self.partitions:
            if (offset := writer.offsets[partition]) != self.end_offset - 1:
                raise Failure(
                    f"a write to {partition} got offset {offset}, not {self.end_offset - 1}"
                )

    def switch(self, direction: str | None) -> str:
        """Without a direction, it restarts Kafka."""
        self.deployment.stop(WITHIN_S)
        began = time.monotonic()
        if direction:
            migration = Migration(self.deployment.programs.hayase, direction, self.server)
            migration.succeed("--execute", within_s=WITHIN_S)
        migrated = time.monotonic()
        # Kafka keeps every segment open, and the take-over has added one to each partition.
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        if direction == "to-kafka" and 2 * self.size.partitions + SPARE_FILES > limit:
            return f"{migrated - began:.1f} s to migrate; Kafka needs more than {limit:,} files"
        self.deployment.launch(is_kafka=direction != "from-kafka")
        self.wait_until_answering()
        self.write(1, is_idempotent=False)
        total = f"{time.monotonic() - began:.1f} s"
        return f"{total} ({migrated - began:.1f} s to migrate)" if direction else total


def measure_all(programs: Programs, sizes: list[Size], stays_on_kafka: bool, home: Path) -> str:
    """Prints a table, row by row."""
    programs = dataclasses.replace(programs, jvm_options=JVM_OPTIONS)
    columns: dict[str, str | None] = {"Restart of Kafka": None}
    if not stays_on_kafka:
        columns |= {"Take-over": "from-kafka", "Hand-back": "to-kafka"}
    print("| Partitions | Segments |", " | ".join(columns), "|")
    print("|---" * (2 + len(columns)) + "|", flush=True)
    for size in sizes:
        folder = home / "{}-partitions-{}-MiB".format(*size)
        folder.mkdir()
        measurement = Measurement(programs, size, folder)
        data = measurement.server.data
        try:
            measurement.fill()
            stored = sum(segment.stat().st_size for segment in data.glob("*/topic-*/*.log"))
            cells = [measurement.switch(direction) for direction in columns.values()]
        finally:
            measurement.deployment.kill()
            shutil.rmtree(data, ignore_errors=True)
        print(f"| {size.partitions:,} | {stored >> 20:,} MiB |", " | ".join(cells), "|", flush=True)
    return "every partition went on at its offset"
