"""The parts of a soak's load. Each is one round, which is repeated until the time is up."""

import socket
import struct
import subprocess
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

PATIENCE_S = 120
CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
SMALL_LOGS = ["segment.bytes=1048576", "retention.bytes=8388608", "file.delete.delay.ms=0"]
API_VERSIONS = struct.pack(">ihhih", 10, 18, 0, 1, -1)


@dataclass(frozen=True)
class Load:
    binary: Path
    address: tuple[str, int]
    metrics_url: str

    def run(self, *words: str, text: str = "") -> str:
        command = [str(self.binary), *words, "-b", "{}:{}".format(*self.address)]
        done = subprocess.run(
            command, input=text, capture_output=True, text=True, timeout=PATIENCE_S
        )
        if done.returncode != 0:
            raise RuntimeError(f"hayase {' '.join(words)}: {done.stdout}{done.stderr}")
        return done.stdout

    def create(self, topic: str, partitions: int, *settings: str) -> None:
        flags = [word for setting in settings for word in ("--config", setting)]
        self.run("topic", "create", topic, "--partitions", str(partitions), *flags)

    def prepare(self) -> None:
        self.create("steady", 4, *SMALL_LOGS)
        self.create("keyed", 2, "cleanup.policy=compact", "segment.ms=5000")
        self.write_keys(0)

    def stream(self, _: int) -> None:
        """2 MB/s, written and read back, with every record verified."""
        rate = [
            "--rate",
            "2000",
            "--record-size",
            "1000",
            "--linger",
            "20ms",
            "--allow-missed-rate",
        ]
        self.run("bench", "latency", "--topic", "steady", *rate, "--duration", "20s")

    def write_keys(self, number: int) -> None:
        """A new idempotent producer, on a compacted topic."""
        lines = "".join(f"{key}:{number}\n" for key in range(200))
        self.run("produce", "keyed", "-K", ":", "-z", CODECS[number % len(CODECS)], text=lines)
        time.sleep(1)

    def visit_as_group(self, number: int) -> None:
        """A new group reads and commits. Every other one is deleted, and the rest expire."""
        group = f"visitor-{number}"
        self.run("consume", "keyed", "--group", group, "--count", "100")
        if number % 2:
            self.run("group", "delete", group)
        time.sleep(1)

    def use_a_topic(self, number: int) -> None:
        topic = f"passing-{number}"
        self.create(topic, 2)
        self.run("produce", topic, text="one\ntwo\n")
        self.run("topic", "delete", topic)
        time.sleep(10)

    def churn_connections(self, number: int) -> None:
        """Some get their answer, some leave before it, and some in the middle of a frame."""
        with socket.create_connection(self.address, PATIENCE_S) as connection:
            connection.sendall(API_VERSIONS[:7] if number % 3 == 0 else API_VERSIONS)
            if number % 3 == 1 and not connection.recv(1 << 16):
                raise RuntimeError("ApiVersions got no answer")
        time.sleep(0.02)

    def written_bytes(self) -> int:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.metrics_url, timeout=PATIENCE_S) as response:
            lines: list[str] = response.read().decode().splitlines()
        counts = [line for line in lines if line.startswith("hayase_topic_in_bytes_total")]
        return sum(int(line.split()[-1]) for line in counts)
