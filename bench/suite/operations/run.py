"""One run of an operation on one side: the programs that make its load."""

import contextlib
import os
import subprocess
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.system import CACHE, Failure, spawn

from ..brokers import Brokers
from .meter import Sample, measuring

FRANZ = CACHE / "drivers/franz"
PATIENCE_S = 300
# Brokers.settle knows a deleted topic's folders by this prefix.
PREFIX = "hayase-bench-"


def digest(file: Path) -> tuple[int, int]:
    """The number of its lines, and a checksum that does not depend on their order."""
    with file.open("rb") as lines:
        sums = list(map(zlib.crc32, lines))
    return len(sums), sum(sums)


@contextlib.contextmanager
def file_in_memory() -> Iterator[Path]:
    """The write-back of one on disk would count as the broker's."""
    with open(os.memfd_create("lines"), "rb") as file:
        yield Path(f"/proc/self/fd/{file.fileno()}")


@dataclass
class Run:
    brokers: Brokers
    # Of its topic and its files.
    name: str
    seed: int
    # 1 for the usual size, or 10.
    factor: int
    # The share of the usual time and data, for a quick look.
    scale: float

    @property
    def topic(self) -> str:
        return PREFIX + self.name

    def scaled(self, amount: int) -> int:
        return max(1, round(amount * self.scale))

    def franz(self, operation: str, **settings: object) -> list[object]:
        usual = {"brokers": self.brokers.bootstrap, "topic": self.topic, "seed": self.seed}
        pairs = (usual | {"ms": self.scaled(1000)} | settings).items()
        return [FRANZ, operation, *(f"{key.replace('_', '-')}={value}" for key, value in pairs)]

    def on_load_core(self, command: Sequence[object]) -> list[str]:
        pinned = ["taskset", "--cpu-list", self.brokers.session.load_core]
        return list(map(str, ["timeout", "--verbose", PATIENCE_S, *pinned, *command]))

    def execute(
        self, command: Sequence[object], source: Path | None = None, sink: Path | None = None
    ) -> None:
        with open(source or os.devnull, "rb") as stdin, open(sink or os.devnull, "wb") as stdout:
            words = self.on_load_core(command)
            done = subprocess.run(words, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE)
        if done.returncode:
            raise Failure(f"{command[0]} exited with {done.returncode}: {done.stderr.decode()}")

    def timed(self, operation: str, *, deletes: bool = False, **settings: object) -> Sample:
        """One of the driver's timed operations. If it `deletes` topics, their removal counts."""
        command = self.on_load_core(self.franz(operation, **settings))
        with spawn(command, subprocess.PIPE, subprocess.PIPE) as driver:
            assert driver.stdin and driver.stdout
            if driver.stdout.readline():
                with measuring(self.brokers) as sample:
                    began = time.monotonic()
                    os.write(driver.stdin.fileno(), b"\n")
                    sample.units = int(driver.stdout.readline() or 0)
                    sample.seconds = time.monotonic() - began
                    if deletes and sample.units:
                        self.brokers.settle()
            complaint = driver.communicate()[1].decode().strip()
        if driver.returncode:
            # The next runs would wait for its topic to go.
            with contextlib.suppress(Failure):
                self.execute(self.franz("delete"))
            raise Failure(complaint)
        return sample

    @contextlib.contextmanager
    def lines(self, count: int, size: int, settings: str = "") -> Iterator[tuple[Path, Path]]:
        """A topic, a file of lines to write to it, and a file that must get the same lines."""
        with file_in_memory() as written, file_in_memory() as read:
            self.execute(self.franz("lines", count=count, size=size), sink=written)
            self.execute(self.franz("create", partitions=6, settings=settings))
            try:
                yield written, read
            finally:
                self.execute(self.franz("delete"))
            if digest(read) != digest(written):
                raise Failure("the lines read are not those written")
