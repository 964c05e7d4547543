"""The run `queue`: share workers take what the writers write, through a proxy that takes notes.

A worker takes NAME BOOTSTRAP TOPIC CONSUMERS WORK_MS and then client settings, KEY=VALUE. Each of
its share consumers has the client id NAME.NUMBER, prints "PARTITION OFFSET VALUE" for each record,
and holds a poll's records for WORK_MS. By the offset modulo 100, it always releases 0, rejects 1
and 2, releases 3 to 7 at their first delivery, and accepts the rest.
"""

import contextlib
import functools
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from launcher.system import CACHE, Failure

from . import faults, share_wire, wire
from .check import intact_bytes, records
from .deliveries import DELIVERY_LIMIT, LOCK_S, Ledger, Sighting, name
from .load import PARTITIONS, TOPIC, Transcript, java_driver
from .proxy import ProxiedStage, Tap
from .share_wire import SHARE_FETCH, Position, Request
from .stage import Machine, Stage
from .writers import Writers

DRIVERS = Path(__file__).parent / "drivers"
JAVA_WORKER = DRIVERS / "Worker.java"
# In each of three workers, so that two consumers share each partition.
CONSUMERS = 2 * PARTITIONS // 3
WORK_MS = 30
SIGHTING_INTERVAL_S = 0.2
GROUP_SETTINGS = {
    "share.auto.offset.reset": "earliest",
    "share.record.lock.duration.ms": str(LOCK_S * 1000),
    "share.delivery.count.limit": str(DELIVERY_LIMIT),
}
WORKER_SETTINGS = [
    "share.acknowledgement.mode=explicit",
    "fetch.max.wait.ms=100",
    "retry.backoff.max.ms=200",
    "reconnect.backoff.max.ms=200",
]


class ShareTap(Tap):
    """Enters one connection's share requests, and their responses, in the ledger."""

    def __init__(self, ledger: Ledger, lock: threading.Lock, node: int) -> None:
        self.ledger, self.lock, self.node = ledger, lock, node
        self.unanswered: dict[int, tuple[Request, float]] = {}
        self.member_ids: set[str] = set()

    def request(self, frame: bytes) -> None:
        if request := share_wire.parse_request(frame):
            self.member_ids.add(request.member_id)
            with self.lock:
                self.unanswered[request.correlation_id] = request, (now := time.monotonic())
                self.ledger.add_request(self.node, request, now)

    def response(self, frame: bytes) -> None:
        if found := self.unanswered.pop(int.from_bytes(frame[4:8]), None):
            request, asked = found
            response = share_wire.parse_response(request, frame)
            with self.lock:
                self.ledger.add_response(self.node, request, asked, response, time.monotonic())

    def close(self) -> None:
        with self.lock:
            if any(request.api == SHARE_FETCH for request, _ in self.unanswered.values()):
                self.ledger.last_lost_fetch = time.monotonic()
            for member_id in self.member_ids:
                self.ledger.end_session(self.node, member_id, time.monotonic())


class Worker:
    """One name, and the processes that have had it."""

    def __init__(self, name: str, command: list[object], home: Path) -> None:
        self.name, self.command, self.home = name, command, home
        self.runs = 0
        self.reads: set[str] = set()
        self.start()

    def start(self) -> None:
        self.runs += 1
        self.current = Transcript(self.command, self.home, f"{self.name}-{self.runs}")

    def poll(self) -> None:
        if (status := self.current.process.poll()) is not None:
            raise Failure(f"the worker {self.name} ended by itself, with {status}")
        self.reads.update(self.current.new_lines())

    def kill(self) -> None:
        if not self.current.output.closed:
            self.reads.update(self.current.new_lines())
            self.current.kill()


class Queue(Writers, ProxiedStage):
    work_ms = WORK_MS

    def settings(self, node: Machine) -> dict[str, str]:
        return super().settings(node) | {
            # The replicas of the state topic are compared from their first byte.
            "share.coordinator.state.topic.prune.interval.ms": str(2**31 - 1),
            # These only save time.
            "share.coordinator.state.topic.num.partitions": "3",
            "group.share.min.record.lock.duration.ms": "1000",
            "group.share.min.session.timeout.ms": "6000",
            "group.share.session.timeout.ms": "6000",
            "group.share.min.heartbeat.interval.ms": "500",
            "group.share.heartbeat.interval.ms": "500",
        }

    def group_of(self, worker: str) -> str:
        return "workers"

    def start_load(self) -> None:
        super().start_load()
        self.ledger, self.lock = Ledger(), threading.Lock()
        ids = {node.network.host: node.id for node in self.nodes}
        bootstrap = self.proxied_bootstrap
        self.proxy.new_tap = lambda broker: ShareTap(self.ledger, self.lock, ids[broker[0]])
        stopping = threading.Event()
        self.stack.callback(stopping.set)
        for node in self.nodes:
            threading.Thread(target=self.watch_epochs, args=(node, stopping), daemon=True).start()
        java = java_driver(JAVA_WORKER)
        librdkafka: list[object] = [CACHE / "venv/bin/python", DRIVERS / "worker.py"]
        exact = ["share.acquire.mode=record_limit", "max.poll.records=50"]
        kinds = {
            "java": (java, exact),
            "librdkafka-a": (librdkafka, []),
            "librdkafka-b": (librdkafka, []),
        }
        self.workers: list[Worker] = []
        for id, (program, own) in kinds.items():
            group = self.group_of(id)
            wire.set_group_settings(self.nodes[0].address, group, GROUP_SETTINGS)
            settings = [*WORKER_SETTINGS, f"group.id={group}", *own]
            command = [*program, id, bootstrap, TOPIC, CONSUMERS, self.work_ms, *settings]
            self.workers.append(worker := Worker(id, command, self.home))
            self.stack.callback(worker.kill)

    def watch_epochs(self, node: Machine, stopping: threading.Event) -> None:
        while not stopping.wait(SIGHTING_INTERVAL_S):
            with contextlib.suppress(OSError):
                asked, view = time.monotonic(), wire.metadata(node.address)
                with self.lock:
                    for (topic, index), partition in view.items():
                        if topic == TOPIC:
                            sighting = Sighting(asked, time.monotonic(), partition.leader_epoch)
                            self.ledger.sightings[node.id, index].append(sighting)

    def has_finished_since(self, who: str | int, since: float) -> bool:
        for worker in self.workers:
            worker.poll()
        return self.ledger.last_success.get(who, 0) > since

    def wait_for_writes(self) -> None:
        since = time.monotonic()
        super().wait_for_writes()
        self.wait_for_workers(since)

    def wait_for_workers(self, since: float) -> None:
        """Until each partition, and each worker, has had a new acknowledgement answered."""
        names: list[str | int] = [*range(PARTITIONS), *(worker.name for worker in self.workers)]
        for who in names:
            what = f"an acknowledgement of {f'partition {who}' if isinstance(who, int) else who}"
            self.wait_for(what, functools.partial(self.has_finished_since, who, since))

    def written(self) -> list[Position]:
        return [
            (partition, ack.offset)
            for driver in self.drivers
            for partition, acks in enumerate(driver.poll().acks)
            for ack in acks
            if ack.offset >= 0
        ]

    def wait_for_reads(self) -> None:
        super().wait_for_reads()
        self.wait_until_settled()

    def wait_until_settled(self) -> None:
        left = self.written()

        def is_settled() -> bool:
            with self.lock:
                left[:] = [position for position in left if not self.ledger.is_settled(position)]
            return not left

        try:
            self.wait_for("the workers to finish", is_settled)
        except Failure as failure:
            with self.lock:
                first = next(self.ledger.broken_promises(left), "")
            raise Failure(f"{failure}, with {len(left)} records left: {first}") from None

    def broken_promises(self) -> Iterator[str]:
        for worker in self.workers:
            worker.kill()
        yield from super().broken_promises()
        stored = {
            (partition, record.offset): record.value
            for partition in range(PARTITIONS)
            for log in self.stored(TOPIC, partition)[:1]
            for record in records(log[: intact_bytes(log)])
        }
        lines = {f"{partition} {offset} {value}" for (partition, offset), value in stored.items()}
        for worker in self.workers:
            for line in sorted(worker.reads - lines):
                yield f"misread: {worker.name} got {line!r}, which is not in the log"
        with self.lock:
            for position in self.ledger.deliveries.keys() - stored.keys():
                yield f"invented: {name(position)} was acquired, and is not in the log"
            yield from list(self.ledger.broken_promises(stored))


class CarelessQueue(Queue):
    """Each worker is in a group of its own, and all end before the writers."""

    # Long enough for two groups to hold a record at once.
    work_ms = 400

    def group_of(self, worker: str) -> str:
        return worker

    def finish(self) -> None:
        for worker in self.workers:
            worker.kill()
        Writers.wait_for_writes(self)
        super().finish()

    def wait_until_settled(self) -> None:
        pass


def pick_worker(stage: Stage) -> Worker:
    """One that has just been given records, and so most likely holds them."""
    assert isinstance(stage, Queue)
    worker = stage.random.choice(stage.workers)
    worker.poll()
    before, deadline = len(worker.reads), time.monotonic() + LOCK_S
    while len(worker.reads) == before and time.monotonic() < deadline:
        time.sleep(WORK_MS / 10_000)
        worker.poll()
    return worker


def kill_worker(stage: Stage) -> str:
    worker = pick_worker(stage)
    worker.kill()
    worker.start()
    return worker.name


def pause_worker(stage: Stage) -> str:
    """Half the time until its locks have expired, so that its acknowledgements come late."""
    worker = pick_worker(stage)
    worker.current.process.send_signal(signal.SIGSTOP)
    is_long = stage.random.random() < 0.5
    time.sleep(LOCK_S * is_long)
    stage.linger(LOCK_S / 2)
    worker.current.process.send_signal(signal.SIGCONT)
    return worker.name + ", past its locks" * is_long


WORKER_FAULTS: list[faults.Fault] = [kill_worker, pause_worker]
