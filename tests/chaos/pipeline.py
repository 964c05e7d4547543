"""The run in which two transactional copiers move records between topics, through a proxy.

Kafka's TransactionalMessageCopier speaks the second version of transactions, and drivers/copier.py,
on librdkafka, the first. Each reads a partition of its own, aborts a third of its transactions,
and prints JSON lines with "totalProcessed". They share a partition of the output, which a
`read_committed` consumer follows, printing "PARTITION VALUE".
"""

import functools
import json
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from launcher.system import CACHE, Failure, run

from . import faults, wire
from .check import check_copies, check_replicas, intact_bytes, records, settle_transactions
from .load import Transcript, java
from .proxy import END_TXN, PRODUCE, ProxiedStage, Trap
from .stage import Machine, Stage

INPUT, OUTPUT = "input", "output"
PARTITIONS = 3
TRANSACTION_TIMEOUT_MS = 6000
PACE_S = 0.1
# The records in a transaction, and at the end, when what is left is copied in a hurry.
SIZE, LAST_SIZE = 6, 300
LIBRDKAFKA: list[object] = [CACHE / "venv/bin/python", Path(__file__).parent / "drivers/copier.py"]


def is_longer(first: list[str], second: list[str]) -> bool:
    return len(first) > len(second)


class Copier:
    """One transactional id. A process that ends by itself is replaced, as in production."""

    def __init__(self, name: str, partition: int, bootstrap: str, home: Path) -> None:
        self.name, self.partition, self.bootstrap, self.home = name, partition, bootstrap, home
        self.inputs: list[str] = []
        self.size, self.runs, self.commits, self.total = SIZE, 0, 0, 0
        self.timeout_ms = TRANSACTION_TIMEOUT_MS
        self.current: Transcript | None = None

    def command(self) -> list[object]:
        if self.name == "librdkafka":
            route = [INPUT, self.partition, OUTPUT, PARTITIONS]
            limits = [self.size, self.timeout_ms]
            return [*LIBRDKAFKA, "copy", self.bootstrap, self.name, *route, *limits]
        options = {
            "broker-list": self.bootstrap,
            "transactional-id": self.name,
            "consumer-group": self.name,
            "input-topic": INPUT,
            "input-partition": self.partition,
            "output-topic": OUTPUT,
            "transaction-size": self.size,
            "transaction-timeout": self.timeout_ms,
        }
        tool = java("org.apache.kafka.tools.TransactionalMessageCopier")
        flags = [f"--{key}={value}" for key, value in options.items()]
        return [*tool, *flags, "--enable-random-aborts"]

    def destination(self, number: int) -> int:
        return number % PARTITIONS if self.name == "librdkafka" else self.partition

    def start(self) -> None:
        self.runs, self.total = self.runs + 1, 0
        self.current = Transcript(self.command(), self.home, f"copier-{self.name}-{self.runs}")

    def kill(self) -> None:
        if self.current:
            self.current.kill()
            self.current = None

    def tend(self) -> int:
        """Returns a count that rises when the present process commits."""
        if self.current and self.current.process.poll() is not None:
            self.kill()
        if not self.current:
            self.start()
        assert self.current
        for line in self.current.new_lines():
            total = json.loads(line)["totalProcessed"]
            self.commits, self.total = self.commits + (total > self.total), total
        return self.commits


class Pipeline(ProxiedStage):
    topic = OUTPUT
    isolation = "read_committed"
    # Kafka's copier ends at the offset that was the last when it began. This lasts it a minute.
    backlog = 1500

    def settings(self, node: Machine) -> dict[str, str]:
        return super().settings(node) | {
            # These two only save time.
            "transaction.state.log.num.partitions": "3",
            "transaction.abort.timed.out.transaction.cleanup.interval.ms": "500",
        }

    def start_load(self) -> None:
        super().start_load()
        bootstrap = self.proxied_bootstrap
        self.proxy.pace_s = PACE_S
        names = enumerate(["java", "librdkafka"])
        self.copiers = [Copier(name, index, bootstrap, self.home) for index, name in names]
        for copier in self.copiers:
            self.stack.callback(copier.kill)
        self.create_topic(INPUT, len(self.copiers))
        self.create_topic(OUTPUT, PARTITIONS)
        command = [*LIBRDKAFKA, "read", bootstrap, OUTPUT, PARTITIONS, self.isolation]
        self.output_reader = Transcript(command, self.home, "reader")
        self.stack.callback(self.output_reader.kill)
        self.output_reads: list[list[str]] = [[] for _ in range(PARTITIONS)]
        self.read_counts: Counter[str] = Counter()
        self.unstable: list[str] = []
        self.is_copying = True
        for copier in self.copiers:
            self.feed(copier)

    def feed(self, copier: Copier) -> None:
        first = len(copier.inputs)
        values = [f"{copier.name} {number}" for number in range(first, first + self.backlog)]
        target = [INPUT, f"--partition={copier.partition}", "-b", self.cluster.bootstrap]
        run(self.cluster.hayase, "produce", *target, stdin="\n".join(values) + "\n")
        copier.inputs += values

    def settle(self) -> None:
        self.cluster.wait_until_whole()
        for copier in self.copiers:
            if len(copier.inputs) - self.read_counts[copier.name] < self.backlog // 2:
                self.feed(copier)
        super().settle()

    def wait_for(self, what: str, condition: Callable[[], object]) -> None:
        """Keeps the copiers running and the reads counted meanwhile."""

        def probe() -> object:
            if self.is_copying:
                for copier in self.copiers:
                    copier.tend()
            if (status := self.output_reader.process.poll()) is not None:
                raise Failure(f"the consumer ended by itself, with {status}")
            for line in self.output_reader.new_lines():
                partition, value = line.split(" ", 1)
                self.output_reads[int(partition)].append(value)
                self.read_counts[value.split()[0]] += 1
            return condition()

        self.cluster.wait_for(what, probe)

    def wait_for_commit(self, copier: Copier) -> None:
        commits = copier.tend()
        self.wait_for(f"{copier.name} to commit", lambda: copier.commits > commits)

    def wait_for_writes(self) -> None:
        super().wait_for_writes()
        before = self.read_counts.total()
        for copier in self.copiers:
            self.wait_for_commit(copier)
        self.wait_for("the consumer to get more", lambda: self.read_counts.total() > before)

    def wait_for_reads(self) -> None:
        super().wait_for_reads()
        for index, reads in enumerate(self.output_reads):
            stored = min(self.stored(OUTPUT, index), key=len)
            committed, _ = settle_transactions(records(stored[: intact_bytes(stored)]))
            # A later record is past the aborted ones and the markers too.
            self.wait_for("the consumer", functools.partial(is_longer, reads, committed))

    def acknowledged(self) -> int:
        return super().acknowledged() + self.read_counts.total()

    def catch(self, copier: Copier, api: int) -> Trap:
        trap = self.proxy.trap = Trap(f"producer-{copier.name}", api)
        self.stack.callback(trap.cut.set)
        self.wait_for(f"a request of {copier.name}", lambda: trap.caught)
        return trap

    def expected(self, partition: int) -> list[list[str]]:
        return [
            [value for n, value in enumerate(copier.inputs) if copier.destination(n) == partition]
            for copier in self.copiers
        ]

    def unstable_partitions(self) -> list[str]:
        found = []
        for (topic, index), partition in self.cluster.wait_until_whole().items():
            address = self.nodes[partition.leader - 1].address
            end, stable = (wire.end_offset(address, topic, index, flag) for flag in (False, True))
            if stable < end:
                found.append(f"unstable: {topic}-{index} is stable to offset {stable} of {end}")
        return found

    def finish(self) -> None:
        super().finish()
        self.proxy.pace_s = 0
        for copier in self.copiers:
            copier.size = LAST_SIZE
            copier.kill()
        for partition, reads in enumerate(self.output_reads):
            lasts = {values[-1] for values in self.expected(partition) if values}
            self.wait_for("the last copies", functools.partial(lasts.issubset, reads))
        self.is_copying = False
        for copier in self.copiers:
            copier.kill()
        self.cluster.wait_for("every transaction to end", lambda: not self.unstable_partitions())

    def broken_promises(self) -> Iterator[str]:
        yield from super().broken_promises()
        yield from self.unstable
        for partition in range(PARTITIONS):
            logs, inputs = self.stored(OUTPUT, partition), self.expected(partition)
            stored, readable = check_replicas(logs)
            for log in readable:
                committed, hanging = settle_transactions(records(log))
                stored += [*hanging, *check_copies(committed, inputs)]
            yield from (f"{fault} (in the log of partition {partition})" for fault in stored)
            read = check_copies(self.output_reads[partition], inputs)
            yield from (f"{fault} (as read from partition {partition})" for fault in read)


class CarelessPipeline(Pipeline):
    """Reads what was aborted, and ends in the middle of a transaction."""

    isolation = "read_uncommitted"

    def finish(self) -> None:
        super().finish()
        copier = self.copiers[1]
        # Or on a slow machine its coordinator would abort it before the brokers stop.
        copier.timeout_ms = 600_000
        self.feed(copier)
        self.is_copying = True
        self.catch(copier, END_TXN)
        self.unstable = self.unstable_partitions()


def pick_copier(stage: Stage) -> tuple[Pipeline, Copier]:
    assert isinstance(stage, Pipeline)
    return stage, stage.random.choice(stage.copiers)


def kill_client(stage: Stage) -> str:
    _, copier = pick_copier(stage)
    copier.kill()
    return copier.name


def zombie(stage: Stage) -> str:
    """A client is frozen, replaced and woken, and must find that it is fenced."""
    pipeline, copier = pick_copier(stage)
    pipeline.wait_for_commit(copier)
    stage.linger(2 * PACE_S)
    frozen, copier.current = copier.current, None
    assert frozen
    stage.stack.callback(frozen.kill)
    frozen.process.send_signal(signal.SIGSTOP)
    pipeline.wait_for_commit(copier)
    frozen.process.send_signal(signal.SIGCONT)
    pipeline.wait_for("the zombie to give up", lambda: frozen.process.poll() is not None)
    return copier.name


def delay(stage: Stage, api: int) -> str:
    """A request is held while its sender retries it or is replaced, and then comes three times."""
    pipeline, copier = pick_copier(stage)
    trap = pipeline.catch(copier, api)
    # In the first version, a late EndTxn would pass for that of its sender's next transaction.
    is_killed = stage.random.random() < 0.4 or (api, copier.name) == (END_TXN, "librdkafka")
    if is_killed:
        copier.kill()
    trap.cut.set()
    if is_killed and stage.random.random() < 0.3:
        trap.deliver()
    for _ in range(3):
        pipeline.wait_for_commit(copier)
        stage.linger(2 * PACE_S)
        trap.deliver()
    return f"{copier.name}, {'replaced' if is_killed else 'retrying'} meanwhile"


def delay_produce(stage: Stage) -> str:
    return delay(stage, PRODUCE)


def delay_end_txn(stage: Stage) -> str:
    return delay(stage, END_TXN)


CLIENT_FAULTS: list[faults.Fault] = [delay_produce, delay_end_txn, zombie, kill_client]
