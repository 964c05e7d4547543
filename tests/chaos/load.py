"""The client processes in drivers/, and the history of what they were told.

A driver takes NAME BOOTSTRAP TOPIC PARTITIONS INTERVAL_MS. In each interval it sends the record
"NAME PARTITION NUMBER" to each partition, until its standard input ends. It prints:

    acked PARTITION NUMBER OFFSET SENT_MS ACKED_MS
    failed PARTITION NUMBER REASON
    read PARTITION OFFSET VALUE
    sent COUNT                        once every record has its outcome

The offset is -1 where the broker has said only that it has the record already.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from launcher.system import CACHE, ROOT, Failure, run, spawn

TOPIC = "numbers"
PARTITIONS = 6
INTERVAL_MS = 20
CLASSES = CACHE / "drivers/chaos"


class Ack(NamedTuple):
    number: int
    offset: int
    sent_ms: int
    acked_ms: int


@dataclass
class History:
    """What one driver has printed. The lists of lists go by partition."""

    name: str
    acks: list[list[Ack]] = field(default_factory=lambda: [[] for _ in range(PARTITIONS)])
    reads: list[list[tuple[int, str]]] = field(
        default_factory=lambda: [[] for _ in range(PARTITIONS)]
    )
    failures: list[str] = field(default_factory=list)
    sent: int | None = None

    def add(self, line: str) -> None:
        match line.split():
            case ["acked", partition, *numbers]:
                self.acks[int(partition)].append(Ack(*map(int, numbers)))
            case ["read", partition, offset, *value]:
                self.reads[int(partition)].append((int(offset), " ".join(value)))
            case ["failed", *words]:
                self.failures.append(" ".join(words))
            case ["sent", count]:
                self.sent = int(count)
            case _:
                raise Failure(f"{self.name} printed {line!r}")

    def count(self) -> int:
        return sum(map(len, self.acks))


@functools.cache
def jars() -> str:
    return run(ROOT / "ci/kafka", "classpath").strip()


def java(main: str) -> list[object]:
    options = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx512m"]
    return ["java", *options, "-cp", f"{jars()}:{CLASSES}", main]


def java_driver(source: Path = Path(__file__).parent / "drivers/Load.java") -> list[object]:
    """Compiles the driver if it has changed, and returns the command that runs it."""
    built = CLASSES / f"{source.stem}.class"
    if not built.exists() or built.stat().st_mtime < source.stat().st_mtime:
        paths = ["-cp", f"{jars()}:{CLASSES}", "-sourcepath", source.parent, "-d", CLASSES]
        run("javac", "-proc:none", *paths, source)
    return java(source.stem)


class Transcript:
    """A child process, and the lines that it has printed."""

    def __init__(self, command: Sequence[object], home: Path, name: str) -> None:
        output = home / f"{name}.history"
        with output.open("wb") as stdout, (home / f"{name}.log").open("wb") as stderr:
            self.process = spawn(command, stdout, stderr)
        self.output, self.partial = output.open(), ""

    def new_lines(self) -> list[str]:
        *lines, self.partial = (self.partial + self.output.read()).split("\n")
        return lines

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.output.close()


class Driver(Transcript):
    def __init__(
        self,
        name: str,
        program: Sequence[object],
        bootstrap: str,
        home: Path,
        interval_ms: int = INTERVAL_MS,
        settings: Sequence[str] = (),
    ) -> None:
        self.history = History(name)
        command = [*program, name, bootstrap, TOPIC, PARTITIONS, interval_ms, *settings]
        super().__init__(command, home, name)

    def poll(self) -> History:
        status = self.process.poll()
        for line in self.new_lines():
            self.history.add(line)
        if status is not None and self.history.sent is None:
            raise Failure(f"the client {self.history.name} ended by itself, with {status}")
        return self.history

    def has_written_since(self, time_ms: int) -> bool:
        """Whether each partition has acknowledged a record that was sent after that time."""
        return all(acks and acks[-1].sent_ms > time_ms for acks in self.poll().acks)

    def stop_writing(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()

    def is_done(self) -> bool:
        return self.poll().sent is not None
