"""The parts of a soak's load. Each is one round, which is repeated until the time is up."""

import socket
import struct
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from launcher.metrics import scrape, total
from launcher.node import Address, scram_login

PATIENCE_S = 120
CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
SMALL_LOGS = ["segment.bytes=1048576", "retention.bytes=8388608", "file.delete.delay.ms=0"]
# A record is on the disk for a few seconds, and in the store for a minute.
TIERED = ["remote.storage.enable=true", "local.retention.ms=2000", "retention.ms=60000"]
USER, PASSWORD = "visitor", "the-right-one"
# Each must have risen by the end, or a part of the load has missed its feature.
COUNTERS = [
    "hayase_compactions_total",
    "hayase_share_deliveries_total",
    "hayase_transaction_commits_total",
    "hayase_transaction_aborts_total",
    "hayase_remote_uploaded_bytes_total",
    "hayase_remote_downloaded_bytes_total",
    "hayase_handshakes_total",
    "hayase_failed_handshakes_total",
]
API_VERSIONS = struct.pack(">ihhih", 10, 18, 0, 1, -1)


@dataclass(frozen=True)
class Load:
    binary: Path
    home: Path
    address: Address
    sasl_address: Address
    http_address: Address

    def run(self, *words: str, text: str = "", address: Address | None = None) -> str:
        command = [str(self.binary), *words, "-b", "{}:{}".format(*address or self.address)]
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
        self.create("ledger", 2, *SMALL_LOGS)
        self.create("archive", 2, *TIERED)
        self.run("group", "alter", "workers", "--config=share.auto.offset.reset=earliest")
        self.run("user", "create", USER, text=PASSWORD)
        self.write_keys(0)

    def bench(self, *flags: str) -> None:
        """Writes and reads back, with every record verified."""
        self.run("bench", "latency", "--linger=20ms", "--allow-missed-rate", *flags)

    def stream(self, _: int) -> None:
        self.bench("--topic=steady", "--rate=2000", "--record-size=1000", "--duration=20s")

    def transact(self, _: int) -> None:
        """Each round has new transactional ids, which then expire."""
        transactions = ["--transaction-records=10", "--abort-share=0.3"]
        self.bench("--topic=ledger", "--rate=200", *transactions, "--duration=10s")

    def use_a_queue(self, _: int) -> None:
        """A new topic and share group, which are deleted afterwards."""
        self.bench("--consume=share", "--partitions=2", "--rate=200", "--duration=10s")

    def visit_as_worker(self, _: int) -> None:
        """A new member of a lasting share group."""
        self.run("consume", "keyed", "--share", "--group=workers", "--count=100")
        time.sleep(1)

    def use_the_store(self, number: int) -> None:
        """Searches by time, and reads what has left the disk."""
        self.run("produce", "archive", text=f"{number:1000}\n" * 100)
        self.run("consume", "archive", "--from=20s", "--exit-at-end")
        time.sleep(2)

    def log_in(self, number: int) -> None:
        """Every other password is wrong."""
        password = "a-wrong-one" if number % 2 else PASSWORD
        (file := self.home / "client.properties").write_text("\n".join(scram_login(USER, password)))
        try:
            self.run("topic", "list", f"--command-config={file}", address=self.sasl_address)
        except RuntimeError as error:
            if password == PASSWORD or "authentication" not in str(error).lower():
                raise
        else:
            if password != PASSWORD:
                raise RuntimeError("a wrong password was accepted")
        time.sleep(0.2)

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
        """Every other one is tiered, and has objects in the store when it is deleted."""
        topic = f"passing-{number}"
        self.create(topic, 2, *TIERED * (number % 2))
        self.run("produce", topic, text="one\ntwo\n")
        time.sleep(5)
        self.run("topic", "delete", topic)

    def churn_connections(self, number: int) -> None:
        """Some get their answer, some leave before it, and some in the middle of a frame."""
        with socket.create_connection(self.address, PATIENCE_S) as connection:
            connection.sendall(API_VERSIONS[:7] if number % 3 == 0 else API_VERSIONS)
            if number % 3 == 1 and not connection.recv(1 << 16):
                raise RuntimeError("ApiVersions got no answer")
        time.sleep(0.02)

    def written_bytes(self) -> int:
        return int(total(scrape(self.http_address), "hayase_topic_in_bytes_total"))

    def idle_counters(self) -> list[str]:
        page = scrape(self.http_address)
        return [name for name in COUNTERS if not total(page, name)]
