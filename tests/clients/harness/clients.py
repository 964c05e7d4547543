"""The real clients, behind the command line of drivers/README.md."""

import sys
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from .system import CACHE, ROOT, kafka_classpath, require, run

DRIVERS = ROOT / "tests/clients/drivers"
# In the order of their numbers in a batch's attributes.
CODECS = ("none", "gzip", "snappy", "lz4", "zstd")
NULL = "NULL"


class Record(NamedTuple):
    timestamp: int
    key: str
    value: str
    headers: str = ""


def parse_records(lines):
    """Returns (partition, offset, record) for each record line."""
    rows = (line.split("\t")[1:] for line in lines if line.startswith("record\t"))
    return [(int(p), int(o), Record(int(t), *rest)) for p, o, t, *rest in rows]


@dataclass(frozen=True)
class Client:
    name: str
    needs: tuple
    launcher: tuple
    codecs: tuple = CODECS
    sets_timestamps: bool = True
    reads_log_append_time: bool = True
    cooperative: bool = True
    static: bool = True

    def command(self, verb, broker, topic, **options):
        require(*self.needs)
        launcher = [part() if callable(part) else part for part in self.launcher]
        return [*launcher, verb, broker.address, topic, *(f"{k}={v}" for k, v in options.items())]

    def write(self, broker, topic, records, codec="none", **options):
        lines = "".join("\t".join(map(str, record)) + "\n" for record in records)
        run(*self.command("write", broker, topic, codec=codec, **options), stdin=lines)

    def read(self, broker, topic, partitions, count, fetch_bytes=1 << 20, **options):
        """Returns a list of (offset, record) for each partition, in the order of delivery."""
        options |= {"partitions": partitions, "count": count, "fetch_bytes": fetch_bytes}
        seen = [[] for _ in range(partitions)]
        output = run(*self.command("read", broker, topic, **options))
        for partition, offset, record in parse_records(output.splitlines()):
            seen[partition].append((offset, record))
        return seen


def python_driver(name):
    return (sys.executable, DRIVERS / f"python/{name}_driver.py")


def go_driver(name):
    return (CACHE / "drivers/go", name)


def java_classpath():
    return f"{kafka_classpath()}:{CACHE / 'drivers/java'}"


EAGER_ONLY = {"cooperative": False, "static": False}
SHORT_LIVED = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx256m")

KCAT = Client("kcat", ("kcat",), python_driver("kcat"), sets_timestamps=False)
CONFLUENT = Client("confluent-kafka", (), python_driver("confluent"))
KAFKA_PYTHON = Client("kafka-python", (), python_driver("kafka_python"))
FRANZ_GO = Client("franz-go", ("go",), go_driver("franz-go"))
JAVA = Client("java", ("javac",), ("java", *SHORT_LIVED, "-cp", java_classpath, "Driver"))
SARAMA = Client("sarama", ("go",), go_driver("sarama"))
KAFKA_GO = Client(
    "kafka-go", ("go",), go_driver("kafka-go"), reads_log_append_time=False, **EAGER_ONLY
)
KAFKAJS = Client(
    "kafkajs",
    ("node", "npm"),
    ("node", CACHE / "drivers/node/driver.js"),
    codecs=CODECS[:2],
    **EAGER_ONLY,
)
CLIENTS = (KCAT, CONFLUENT, KAFKA_PYTHON, FRANZ_GO, JAVA, SARAMA, KAFKA_GO, KAFKAJS)


def each_client(which=lambda client: True):
    return pytest.mark.parametrize("client", list(filter(which, CLIENTS)), ids=lambda c: c.name)
