"""The run `tiered`: the topic keeps a few seconds on disk, and the rest in an S3 server."""

import contextlib
import ctypes
import functools
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launcher.system import HOST, Failure
from tiering.objects import RemotePartition
from tiering.proxy import Fault as StoreFault
from tiering.proxy import Proxy
from tiering.store import BROKER_SETTINGS, Bucket, seaweedfs, with_store
from tiering.tiers import tiers

from . import damage, faults
from .check import check_partition, whole_batches
from .faults import LONGEST_S, Fault
from .load import PARTITIONS, TOPIC, History
from .machine import CLONE_NEWNET, Network
from .rereader import PAUSE_S, Rereader
from .stage import Machine, Options, Stage
from .writers import Writers

TOPIC_SETTINGS = [
    "remote.storage.enable=true",
    "local.retention.bytes=4000",
    "retention.ms=-1",
]


def listen_in(network: Network) -> socket.socket:
    """On that namespace's loopback. So a broker that is cut off from its peers still uploads."""

    def listen() -> socket.socket:
        with open(network.namespace) as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise Failure(f"cannot enter a namespace: {os.strerror(ctypes.get_errno())}")
        return socket.create_server((HOST, 0))

    # Only that thread moves.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(listen).result()


class TieredWriters(Writers):
    tiered_segment_ms = 2000
    reread_pause_s = PAUSE_S

    def __init__(self, options: Options, home: Path, stack: contextlib.ExitStack) -> None:
        store = stack.enter_context(seaweedfs(home / "store", home / "store.log"))
        super().__init__(options, home, stack)
        self.bucket = Bucket(store)
        self.uploaded = functools.cache(lambda it: RemotePartition(self.bucket, TOPIC, it).log())
        """A partition's bytes in the store, once the brokers have ended."""
        self.proxies = {node: Proxy(listen_in(node.network), store, stack) for node in self.nodes}

    def settings(self, node: Machine) -> dict[str, str]:
        # One broker copies only what is not uploaded, and the others all of the leader's local log.
        skips = {"follower.fetch.last.tiered.offset.enable": str(node.id == 3).lower()}
        return super().settings(node) | BROKER_SETTINGS | skips

    def configure(self, is_lone: bool) -> None:
        super().configure(is_lone)
        for node, proxy in self.proxies.items():
            node.command = [*with_store(proxy.port), *node.command]

    def topic_settings(self, topic: str) -> list[str]:
        own = [*TOPIC_SETTINGS, f"segment.ms={self.tiered_segment_ms}"]
        return own if topic == TOPIC else super().topic_settings(topic)

    def is_store_failing(self) -> bool:
        return any(proxy.rule for proxy in self.proxies.values())

    def start_load(self) -> None:
        super().start_load()
        self.rereader = Rereader(self.cluster, self.reread_pause_s)
        self.stack.callback(self.rereader.stop)
        self.wait_for_tiers("a segment to leave each disk", is_final=False)

    def wait_for_tiers(self, what: str, is_final: bool) -> None:
        def probe() -> bool:
            view = self.cluster.wait_until_whole()
            leaders = [self.nodes[view[TOPIC, index].leader - 1] for index in range(PARTITIONS)]
            found = [tiers(node.address, TOPIC, index) for index, node in enumerate(leaders)]
            return all(it.local_start and (it.remote_end == it.end or not is_final) for it in found)

        self.wait_for(what, probe)

    def remote(self) -> list[RemotePartition]:
        return [RemotePartition(self.bucket, TOPIC, index) for index in range(PARTITIONS)]

    def finish(self) -> None:
        super().finish()
        self.wait_for_tiers("the upload of every record", is_final=True)
        self.rereader.wait_for_whole_pass()
        self.rereader.stop()
        # The verdict names what is left.
        with contextlib.suppress(Failure):
            self.cluster.wait_for(
                "the sweep", lambda: not any(r.faults() for r in self.remote()), 15
            )

    def stored(self, topic: str, partition: int) -> list[bytes]:
        logs = super().stored(topic, partition)
        return [joined(self.uploaded(partition), log) for log in logs] if topic == TOPIC else logs

    def check(self, partition: int, histories: list[History]) -> list[str]:
        remote = RemotePartition(self.bucket, TOPIC, partition)
        # The store has every record, and so is checked as node 4.
        logs = [*self.stored(TOPIC, partition), self.uploaded(partition)]
        refused = sorted(at for index, at in self.rereader.out_of_range if index == partition)
        return [
            *(f"out of range: a leader refused offset {offset}" for offset in refused),
            *remote.faults(),
            *check_partition(partition, logs, [*histories, self.rereader.history]),
        ]


def joined(remote: bytes, local: bytes) -> bytes:
    """The whole log as one replica would serve it."""
    return whole_batches(remote, int.from_bytes(local[:8])) + local if local else remote


def fail_store(stage: Stage, *kinds: StoreFault) -> str:
    """For all brokers or for one. Half the time a broker fails meanwhile."""
    assert isinstance(stage, TieredWriters)
    kind, leaders = stage.random.choice(kinds), stage.cluster.wait_until_whole()
    one = stage.nodes[leaders[TOPIC, stage.random.randrange(PARTITIONS)].leader - 1]
    nodes, beside = stage.random.choice([stage.nodes, [one]]), ""
    with contextlib.ExitStack() as stack:
        rules = [stack.enter_context(stage.proxies[node].failing(kind)) for node in nodes]
        stage.wait_for("a request to the store", lambda: any(rule.hits for rule in rules))
        stage.wait_for_writes()
        stage.linger(LONGEST_S)
        if stage.random.random() < 0.5:
            fault = stage.random.choice(FAULTS_BESIDE)
            beside = f", with {fault.__name__}: {fault(stage)}"
    return f"it {kind.value} for the nodes {[node.id for node in nodes]}{beside}"


def delay_store(stage: Stage) -> str:
    return fail_store(stage, StoreFault.DELAY, StoreFault.HANG)


def refuse_store(stage: Stage) -> str:
    return fail_store(stage, StoreFault.BUSY, StoreFault.FORBID, StoreFault.FULL)


def cut_store(stage: Stage) -> str:
    return fail_store(stage, StoreFault.CUT)


def corrupt_store(stage: Stage) -> str:
    return fail_store(stage, StoreFault.DROP, StoreFault.FLIP_WRITES, StoreFault.FLIP_READS)


# None waits for a replica to catch up, which may need the store.
FAULTS_BESIDE: list[Fault] = [
    faults.kill_leader,
    faults.kill_all,
    faults.pause,
    faults.split,
    faults.wipe_disk,
    faults.cut_power,
]
STORE_FAULTS: list[Fault] = [delay_store, refuse_store, cut_store, corrupt_store]
# These two wait for old bytes to return to a disk, which local retention forbids.
UNFIT = damage.remove_segments, damage.flip_bits
TIERED_FAULTS = 3 * STORE_FAULTS + [fault for fault in faults.BROKER_FAULTS if fault not in UNFIT]
