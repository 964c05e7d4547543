"""Kafka's own performance tools, in the shape of `bulk`, as a check on our generator."""

import base64
import random
import re
import statistics

from launcher.system import ROOT, Failure, run

from .brokers import Brokers
from .kafka import java_on
from .session import Session, table

Rates = dict[str, list[tuple[float, float]]]
# Brokers.settle knows a deleted topic's folders by this prefix.
TOPIC = "hayase-bench-cross-check"


def measure(session: Session, brokers: Brokers, records: int) -> tuple[float, float]:
    """The MiB/s of writing, and then of reading."""

    def tool(name: str, *arguments: object) -> str:
        java = [*java_on(session.load_core, "-Xms1g -Xmx1g -XX:+UseSerialGC"), ROOT / "ci/kafka"]
        target = ["--bootstrap-server", brokers.bootstrap, "--topic", TOPIC]
        return run(
            "timeout", 300, *java, "run", f"org.apache.kafka.tools.{name}", *target, *arguments
        )

    # With one payload from a file, the tool does not spend its core making random bytes.
    payload = session.data / "payload"
    payload.write_bytes(base64.b64encode(random.randbytes(768)))
    brokers.create_topic(TOPIC, 16)
    session.fill_page_cache("bulk")
    written = tool(
        "ProducerPerformance",
        *["--num-records", records, "--payload-file", payload],
        *["--throughput", -1, "--command-property", "acks=all", "batch.size=1048576"],
        *["linger.ms=5", "buffer.memory=134217728", "send.buffer.bytes=-1"],
    )
    read = tool("ConsumerPerformance", "--num-records", records, "--timeout", 60000)
    run(session.binary, "topic", "delete", TOPIC, "-b", brokers.bootstrap)
    write_rates = re.findall(rf"^{records} records sent, ([\d.]+)", written, re.MULTILINE)
    rows = (line.split(", ") for line in read.splitlines())
    read_rates = [row[9] for row in rows if len(row) > 9 and row[4] == str(records)]
    if not (write_rates and read_rates):
        raise Failure(f"not every record was written and read: {written} {read}")
    return float(write_rates[-1]) / 1024, float(read_rates[-1]) / 1024


def summary(values: tuple[float, ...]) -> str:
    return f"{statistics.median(values):.0f} ({min(values):.0f} to {max(values):.0f})"


def render(rates: Rates, records: int) -> str:
    header = ["Broker", "ProducerPerformance, MiB/s", "ConsumerPerformance, MiB/s"]
    rows = ([label, *map(summary, zip(*runs, strict=True))] for label, runs in rates.items())
    shape = f"{records:,} records of 1 KiB in 1 MiB batches to 16 partitions"
    return f"Kafka's own tools, {shape}, as median and range:\n\n{table(header, rows)}"
