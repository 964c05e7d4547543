"""One run's cluster and machines, from their start to the verdict. Subclasses bring the load."""

import contextlib
import random
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from launcher.node import Node, hayase_command
from launcher.system import Failure

from .check import compare_replicas, from_common_start, stored_bytes
from .cluster import Cluster
from .commits import Committer
from .machine import Clock, Network, Volume

BROKER_PORT, QUORUM_PORT = 9092, 9093
BROKER_SETTINGS = {
    # These three only save time.
    "offsets.topic.num.partitions": "3",
    "group.initial.rebalance.delay.ms": "0",
    "log.scrub.interval.ms": "1000",
    # A clock that is moved for a second meets every check for expiry.
    "log.retention.check.interval.ms": "200",
    "offsets.retention.check.interval.ms": "200",
    "transaction.remove.expired.transaction.cleanup.interval.ms": "200",
    # Replicas compact at different times, and could then not be compared.
    "log.cleaner.enable": "false",
}
# Only a build for tests reads it.
FAULT_VARIABLE = "HAYASE_TEST_FAULT"


class Options(NamedTuple):
    binaries: Path
    interval_ms: int


class Machine(Node):
    def __init__(self, id: int, home: Path, stack: contextlib.ExitStack) -> None:
        self.network = Network(id, stack)
        self.volume = Volume(home / f"volume-{id}", stack)
        self.log_volumes = [self.volume]
        self.clock = Clock(home / f"clock-{id}")
        super().__init__(id, (self.network.host, BROKER_PORT), home / f"node-{id}.log")
        self.starts = 0
        stack.callback(self.kill)

    def start(self) -> None:
        """Every third start has one shard instead of two, so that partitions change journals."""
        self.starts += 1
        others = [word for word in self.command if not str(word).startswith("--cores=")]
        self.command = [*others, f"--cores={2 if self.starts % 3 else 1}"]
        super().start()

    def volumes(self) -> list[Volume]:
        return list(dict.fromkeys([self.volume, *self.log_volumes]))

    def wipe(self) -> None:
        for volume in self.volumes():
            shutil.rmtree(volume.data)

    def folder(self, name: str) -> Path:
        folders = [volume.data / name for volume in self.log_volumes]
        return next((folder for folder in folders if folder.exists()), folders[0])

    def kill(self) -> None:
        process = self.process
        super().kill()
        if process:
            self.clock.clean_up_after(process.pid)


class Stage:
    """A subclass adds one load or feature. Its methods call `super()`, so subclasses combine."""

    topic: str
    """The one that the load writes to."""
    brokers = 3
    peer_port = BROKER_PORT
    """Where followers fetch."""
    compacted_topics: tuple[str, ...] = ()
    """Their replicas differ, so the load that writes them must check them."""
    pruned_topics: tuple[str, ...] = ()
    """Their replicas may start at different offsets."""

    def __init__(self, options: Options, home: Path, stack: contextlib.ExitStack) -> None:
        self.options, self.home, self.stack = options, home, stack
        self.nodes = [Machine(id, home, stack) for id in range(1, self.brokers + 1)]
        self.cluster = Cluster(options.binaries / "hayase", self.nodes)
        self.random = random.Random(0)

    def start_load(self) -> None:
        """Creates the topics and starts the clients."""

    def wait_for_writes(self) -> None:
        """Until each client has got something new through."""

    def wait_for_reads(self) -> None:
        """Until each consumer has all that is in its topic now."""

    def acknowledged(self) -> int:
        """How many records have got through."""
        return 0

    def finish(self) -> None:
        """Brings the load to its end."""

    def broken_promises(self) -> Iterator[str]:
        """Each as "KIND: details". The brokers have ended."""
        yield from ()

    def topic_to_damage(self) -> str:
        """One that keeps all its bytes on the disks."""
        return self.topic

    @contextlib.contextmanager
    def fixed_placement(self) -> Iterator[None]:
        """Meanwhile no replica changes brokers, and `holders` is valid."""
        yield

    def holders(self, topic: str, partition: int) -> list[Machine]:
        return self.nodes

    def settings(self, node: Machine) -> dict[str, str]:
        return BROKER_SETTINGS

    def configure(self, is_lone: bool) -> None:
        voters = ",".join(f"{node.id}@{node.network.host}:{QUORUM_PORT}" for node in self.nodes)
        for node in self.nodes:
            settings = self.settings(node) | (
                {} if is_lone else {"controller.quorum.voters": voters}
            )
            settings = {"node.id": str(node.id), **settings}
            data = Path(",".join(str(volume.data) for volume in node.log_volumes))
            serve = hayase_command(self.cluster.hayase, node.address, data, settings)
            # The load is too light to move partitions between shards, so they move at random.
            moving = ["env", f"{FAULT_VARIABLE}=moves"]
            node.command = [*node.network.enter, *moving, *node.clock.enter, *serve]

    def start(self, is_lone: bool) -> None:
        self.configure(is_lone)
        self.cluster.start(self.nodes[:1] if is_lone else self.nodes)
        self.start_load()
        self.committer = Committer(self.cluster, self.topic)
        self.stack.callback(self.committer.stop)
        self.settle()

    def topic_settings(self, topic: str) -> list[str]:
        # Segments roll often, so that faults meet rolls, truncations cross them, and some are old.
        return ["segment.ms=2000"]

    def create_topic(self, topic: str, partitions: int) -> None:
        self.cluster.create_topic(topic, partitions, *self.topic_settings(topic))

    def wait_for(self, what: str, condition: Callable[[], object]) -> None:
        self.cluster.wait_for(what, condition)

    def settle(self) -> None:
        self.cluster.wait_until_whole()
        self.wait_for_writes()

    def linger(self, most_s: float) -> None:
        time.sleep(self.random.uniform(0, most_s))

    def stored(self, topic: str, partition: int) -> list[bytes]:
        holders = self.holders(topic, partition)
        return [stored_bytes(node.folder(f"{topic}-{partition}")) for node in holders]

    def verdict(self) -> Counter[str]:
        """Ends the brokers, prints the first few of each kind of broken promise, and counts all."""
        faults = list(self.committer.broken_promises())
        checked = self.topic, *self.compacted_topics
        others = sorted(key for key in self.cluster.wait_until_whole() if key[0] not in checked)
        # Only after a clean stop do the segments hold all that the journals did.
        for node in self.cluster.running():
            node.stop()
        faults += self.broken_promises()
        for topic, index in others:
            logs = self.stored(topic, index)
            if topic in self.pruned_topics:
                logs = from_common_start(logs)
            # A coordinator may have been writing.
            shared = [log[: min(map(len, logs))] for log in logs]
            faults += [f"{fault} ({topic}-{index})" for fault in compare_replicas(shared)]
        moves = 0
        for node in self.nodes:
            lines = node.log.read_text(errors="replace").splitlines()
            moves += sum("has moved from shard" in line for line in lines)
            faults += [f"panic: {node}: {line}" for line in lines if "panicked at" in line]
        print(f"{self.home.name}: {moves} moves between shards", flush=True)
        if not moves and FAULT_VARIABLE.encode() in self.cluster.hayase.read_bytes():
            faults.append("unmoved: no partition has changed shards")
        kinds: Counter[str] = Counter()
        for fault in faults:
            kinds[kind := fault.split(":")[0]] += 1
            if kinds[kind] <= 5:
                print(f"{self.home.name}: {fault}", flush=True)
        return kinds

    def keep_evidence(self, failure: Failure) -> None:
        (self.home / "failure.txt").write_text(f"{failure}\n{self.cluster.describe()}\n")
        self.cluster.kill()
        for node in self.nodes:
            for volume in node.volumes():
                with contextlib.suppress(OSError):
                    shutil.copytree(volume.data, self.home / f"data-of-{volume.path.name}")
