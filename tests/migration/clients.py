"""The four client processes that live through a whole scenario: two of Java, two of librdkafka.

Two are drivers as ../chaos/load.py describes them: an idempotent producer and a group's consumer.

The other two take NAME BOOTSTRAP TOPIC PARTITIONS INTERVAL_MS [KEY=VALUE]..., and have a
`read_committed` consumer in a group and two transactional producers. Transaction NUMBER of the
producer ID writes "ID NUMBER 0" and then "ID NUMBER 1" to each partition. In Java it also commits
the offset NUMBER for the group ID.

The producer NAME-busy runs a transaction in each interval and aborts every third, until standard
input ends. NAME-held obeys the lines of standard input: `begin` writes the first records, and
`commit` or `abort` writes the second and ends the transaction. Any error ends the process.
It prints:

    begin|commit|abort ID NUMBER      once that has been acknowledged
    read PARTITION OFFSET VALUE
    done                              after the last transaction
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from chaos import wire
from chaos.check import check_partition
from chaos.load import PARTITIONS, TOPIC, Driver, Transcript, java_driver
from launcher.system import CACHE, Failure, now_ms

from . import requests
from .admin import Admin, Login, results
from .changes import acl, add_user
from .check import check_read_once, check_transactions, committed_values
from .deployment import Deployment
from .files import replica_logs

TRANSACTIONS, TRANSACTION_PARTITIONS = "transactions", 3
TOPICS = {TOPIC: PARTITIONS, TRANSACTIONS: TRANSACTION_PARTITIONS}
LIBRARIES = ["java", "librdkafka"]
GROUPS = [f"{library}-{topic}" for library in LIBRARIES for topic in TOPICS]
# So that each library runs each protocol. The others are classic groups.
CONSUMER_PROTOCOL_GROUPS = [f"java-{TRANSACTIONS}", f"librdkafka-{TOPIC}"]
LOGIN = Login("application", "its-secret", "SCRAM-SHA-512")
INTERVAL_MS = 250
# No record, transaction or group member times out while the cluster is down.
TIMEOUT_MS = 900_000
DRIVERS = Path(__file__).parent / "drivers"


def client_settings(library: str, group: str, protocol: str) -> list[str]:
    settings: dict[str, object] = {
        "delivery.timeout.ms": TIMEOUT_MS,
        "reconnect.backoff.max.ms": 500,
        "retry.backoff.max.ms": 500,
        "group.id": group,
        "group.protocol": protocol,
        "isolation.level": "read_committed",
        "auto.offset.reset": "earliest",
        "auto.commit.interval.ms": 1000,
        "max.poll.interval.ms": TIMEOUT_MS,
    }
    if protocol == "classic":
        settings |= {"session.timeout.ms": TIMEOUT_MS, "heartbeat.interval.ms": 1000}
    if library == "librdkafka":
        settings |= LOGIN.settings()
    else:
        module = "org.apache.kafka.common.security.scram.ScramLoginModule required"
        settings |= {
            "max.block.ms": TIMEOUT_MS,
            # By default it forgets its metadata when no broker is left. A classic group then
            # rebalances, and may read again from its last commit.
            "metadata.recovery.strategy": "none",
            "security.protocol": "SASL_PLAINTEXT",
            "sasl.mechanism": LOGIN.mechanism,
            "sasl.jaas.config": f'{module} username="{LOGIN.user}" password="{LOGIN.password}";',
        }
    return [f"{key}={value}" for key, value in settings.items()]


class TransactionalDriver(Transcript):
    def __init__(
        self, name: str, program: list[object], bootstrap: str, home: Path, settings: Sequence[str]
    ) -> None:
        target = [bootstrap, TRANSACTIONS, TRANSACTION_PARTITIONS, INTERVAL_MS]
        timeout = f"transaction.timeout.ms={TIMEOUT_MS}"
        super().__init__([*program, name, *target, *settings, timeout], home, f"{name}-txn")
        self.busy, self.held = f"{name}-busy", f"{name}-held"
        self.commits: dict[str, list[int]] = {self.busy: [], self.held: []}
        self.last_steps: dict[str, str] = {}
        self.reads: dict[int, list[tuple[int, str]]] = defaultdict(list)
        self.is_done = False

    def poll(self) -> None:
        if (status := self.process.poll()) is not None:
            raise Failure(f"the client with {self.busy} ended by itself, with {status}")
        for line in self.new_lines():
            match line.split():
                case ["begin" | "commit" | "abort" as step, id, number]:
                    self.last_steps[id] = step
                    self.commits[id] += [int(number)] * (step == "commit")
                case ["read", partition, offset, *value]:
                    self.reads[int(partition)].append((int(offset), " ".join(value)))
                case ["done"]:
                    self.is_done = True
                case _:
                    raise Failure(f"the client with {self.busy} printed {line!r}")

    def order(self, step: str) -> None:
        assert self.process.stdin
        self.process.stdin.write(f"{step}\n".encode())
        self.process.stdin.flush()

    def has_done(self, step: str) -> bool:
        return self.last_steps.get(self.held) == step

    def has_more_commits_than(self, count: int) -> bool:
        return len(self.commits[self.busy]) > count

    def has_read(self, values: set[str]) -> bool:
        partitions = range(TRANSACTION_PARTITIONS)
        return all(values <= {value for _, value in self.reads[p]} for p in partitions)


class Clients:
    def __init__(self, deployment: Deployment, admin: Admin, stack: contextlib.ExitStack) -> None:
        self.deployment, self.cluster = deployment, deployment.cluster
        self.prepare(admin)
        bootstrap = ",".join(broker.sasl_address for broker in deployment.brokers)
        script: list[object] = [CACHE / "venv/bin/python", DRIVERS / "librdkafka.py"]
        programs = {
            "java": (java_driver(), java_driver(DRIVERS / "Transactions.java")),
            "librdkafka": ([*script, "numbers"], [*script, "transactions"]),
        }
        self.idempotent: list[Driver] = []
        self.transactional: list[TransactionalDriver] = []
        place = bootstrap, deployment.home
        for name, (numbers, transactions) in programs.items():
            settings = self.settings(name, TOPIC)
            self.idempotent.append(Driver(name, numbers, *place, INTERVAL_MS, settings))
            stack.callback(self.idempotent[-1].kill)
            settings = self.settings(name, TRANSACTIONS)
            self.transactional.append(TransactionalDriver(name, transactions, *place, settings))
            stack.callback(self.transactional[-1].kill)

    def prepare(self, admin: Admin) -> None:
        add_user(admin, LOGIN)
        rules = [acl(LOGIN.user, "ALLOW", "TOPIC", topic) for topic in TOPICS]
        for resource in "GROUP", "TRANSACTIONAL_ID":
            rules += [acl(LOGIN.user, "ALLOW", resource, f"{name}-") for name in LIBRARIES]
        results(admin.client.create_acls(rules))
        for topic, partitions in TOPICS.items():
            replicas = len(self.deployment.brokers)
            admin.create_topic(topic, partitions, replicas, {"segment.ms": "10000"})
        self.cluster.wait_for(
            "the topics", lambda: (TRANSACTIONS, 0) in self.cluster.wait_until_whole()
        )

    def settings(self, library: str, topic: str) -> list[str]:
        group = f"{library}-{topic}"
        is_new = group in CONSUMER_PROTOCOL_GROUPS and self.deployment.programs.is_kafka_4()
        return client_settings(library, group, "consumer" if is_new else "classic")

    def wait_for(self, what: str, condition: Callable[[], object]) -> None:
        """Fails at once if a client or a node has ended, or a send has failed."""

        def probe() -> object:
            self.deployment.check_alive()
            for driver in self.idempotent:
                if failures := driver.poll().failures:
                    raise Failure(f"a send of {driver.history.name} failed: {failures[0]}")
            for transactional in self.transactional:
                transactional.poll()
            return condition()

        self.cluster.wait_for(what, probe)

    def commits(self) -> dict[str, list[int]]:
        return {id: numbers for d in self.transactional for id, numbers in d.commits.items()}

    def wait_for_progress(self) -> None:
        self.wait_for_writes()
        self.wait_for_reads()

    def wait_for_writes(self) -> None:
        """Until each idempotent and each busy producer has new writes acknowledged."""
        since_ms = now_ms()
        for driver in self.idempotent:
            has_written = functools.partial(driver.has_written_since, since_ms)
            self.wait_for(f"writes of {driver.history.name}", has_written)
        # Three commits in a row have an abort between them.
        counts = [len(driver.commits[driver.busy]) + 2 for driver in self.transactional]
        for producer, count in zip(self.transactional, counts, strict=True):
            has_committed = functools.partial(producer.has_more_commits_than, count)
            self.wait_for(f"commits of {producer.busy}", has_committed)

    def wait_for_reads(self) -> None:
        ends = [
            max(ack.offset for driver in self.idempotent for ack in driver.history.acks[partition])
            for partition in range(PARTITIONS)
        ]

        def has_read_to_ends(driver: Driver) -> bool:
            pairs = zip(driver.history.reads, ends, strict=True)
            return all(reads and reads[-1][0] >= end for reads, end in pairs)

        lasts = {v for id, ns in self.commits().items() for v in committed_values(id, ns[-1:])}
        for name, plain, reader in zip(LIBRARIES, self.idempotent, self.transactional, strict=True):
            self.wait_for(f"reads of {name}", functools.partial(has_read_to_ends, plain))
            self.wait_for(f"committed reads of {name}", functools.partial(reader.has_read, lasts))

    def step_held_transactions(self, steps: Sequence[str]) -> None:
        """Takes a step for each library."""
        for driver, step in zip(self.transactional, steps, strict=True):
            driver.order(step)
        for driver, step in zip(self.transactional, steps, strict=True):
            self.wait_for(f"{driver.held} to {step}", functools.partial(driver.has_done, step))

    def open_transactions(self) -> None:
        """Leaves one open for each library, and waits until no earlier one is open any more."""
        self.step_held_transactions(["begin"] * len(LIBRARIES))
        self.wait_for_writes()

    def check_transactional_offset(self, id: str) -> None:
        """The group must get the offset of the last committed transaction, and of no later one."""
        expected = self.commits()[id][-1:]

        def is_expected() -> bool:
            found = requests.group_offsets(self.deployment.coordinator(id), id)
            return [committed.offset for committed in found.values()] == expected

        self.wait_for(f"the group {id} to have the offsets {expected}", is_expected)

    def finish(self) -> None:
        for client in *self.idempotent, *self.transactional:
            assert client.process.stdin
            client.process.stdin.close()
        self.wait_for("the last sends", lambda: all(d.is_done() for d in self.idempotent))
        self.wait_for("the last transactions", lambda: all(d.is_done for d in self.transactional))
        self.wait_for_reads()
        self.wait_for("the last markers", self.is_stable)
        self.check_transactional_offset("java-busy")

    def is_stable(self) -> bool:
        partitions = self.cluster.wait_until_whole()
        for index in range(TRANSACTION_PARTITIONS):
            leader = self.deployment.brokers[partitions[TRANSACTIONS, index].leader - 1]
            end_offset = functools.partial(wire.end_offset, leader.address, TRANSACTIONS, index)
            if end_offset(True) != end_offset(False):
                return False
        return True

    def broken_promises(self) -> Iterator[str]:
        histories = [driver.history for driver in self.idempotent]
        for index in range(PARTITIONS):
            faults = check_partition(index, replica_logs(self.deployment, TOPIC, index), histories)
            faults += [fault for h in histories for fault in check_read_once(h.reads[index])]
            yield from (f"{fault} ({TOPIC}-{index})" for fault in faults)
        for index in range(TRANSACTION_PARTITIONS):
            logs = replica_logs(self.deployment, TRANSACTIONS, index)
            readers = [driver.reads[index] for driver in self.transactional]
            for fault in check_transactions(self.commits(), logs, readers):
                yield f"{fault} ({TRANSACTIONS}-{index})"

    def summary(self) -> str:
        acknowledged = sum(driver.history.count() for driver in self.idempotent)
        committed = sum(map(len, self.commits().values()))
        return f"{acknowledged} records and {committed} transactions were each read once"
