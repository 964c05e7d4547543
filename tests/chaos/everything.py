"""The run `everything`: the loads, features and faults of the other runs, on one cluster."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from launcher.system import DEADLINE_S

from . import faults
from .activity import HTTP_PORT, Activity
from .compacted import KEYED, CompactedStage
from .disks import DISK_FAULTS, DiskWriters, move_replicas
from .faults import Fault
from .hot_partitions import BALANCE_INTERVAL_MS, HotPartitions
from .pipeline import CLIENT_FAULTS, INPUT, OUTPUT, Pipeline
from .rebalancing import REBALANCING_FAULTS, RebalancedWriters, lose_broker
from .secured import SecuredWriters
from .stage import Machine, Options
from .tiered import STORE_FAULTS, TieredWriters
from .workers import WORKER_FAULTS, Queue
from .writers import Writers

EVERY_FAULT = faults.BROKER_FAULTS + CLIENT_FAULTS + WORKER_FAULTS + DISK_FAULTS
EVERY_FAULT += REBALANCING_FAULTS + STORE_FAULTS
# Only a fault makes replicas change brokers or directories, so each cluster begins with these.
OPENING: list[Fault] = [lose_broker, move_replicas]


# The order matters. The ACLs come before any client, the rebalancer is stopped before the load, and
# the writers finish while the copiers still run.
class Everything(
    SecuredWriters,
    CompactedStage,
    TieredWriters,
    RebalancedWriters,
    DiskWriters,
    Queue,
    Writers,
    Pipeline,
):
    pruned_topics = ("__share_group_state",)
    # The copiers get more input only between faults, and some faults are long here.
    backlog = 10_000
    # These loads are lighter than in their own runs, so that two cores carry them all.
    tiered_segment_ms = 6000
    reread_pause_s = 0.5
    work_ms = 150
    activity_wait_s = DEADLINE_S
    """How long the load goes on after the last fault, if a feature has been idle so far."""

    def __init__(self, options: Options, home: Path, stack: contextlib.ExitStack) -> None:
        super().__init__(options, home, stack)
        self.activity = Activity(self.nodes)

    def settings(self, node: Machine) -> dict[str, str]:
        return super().settings(node) | {
            "http.address": f"{node.network.host}:{HTTP_PORT}",
            "shard.balance.interval.ms": str(BALANCE_INTERVAL_MS),
            "share.coordinator.state.topic.prune.interval.ms": "10000",
            # There are five times as many partitions to move as in `rebalancing`.
            "auto.replica.rebalance.bytes.per.second": "1500000",
        }

    def topic_settings(self, topic: str) -> list[str]:
        return ["segment.ms=5000"] if topic in (INPUT, OUTPUT) else super().topic_settings(topic)

    def topic_to_damage(self) -> str:
        return OUTPUT

    def start(self, is_lone: bool) -> None:
        super().start(is_lone)
        self.activity.start_counting()
        # A partition that a share group reads does not change shards.
        self.hot_partitions = HotPartitions(self.cluster, [KEYED, OUTPUT])
        self.stack.callback(self.hot_partitions.stop)

    def settle(self) -> None:
        super().settle()
        self.activity.sample()

    def wait_for_workers(self, since: float) -> None:
        # Their oldest unfinished record may be in the store alone.
        if not self.is_store_failing():
            super().wait_for_workers(since)

    def finish(self) -> None:
        deadline = time.monotonic() + self.activity_wait_s
        while self.activity.idle() and time.monotonic() < deadline:
            self.settle()
        self.hot_partitions.stop()
        super().finish()

    def broken_promises(self) -> Iterator[str]:
        yield from super().broken_promises()
        counts = ", ".join(f"{what} {count}" for what, count in self.activity.counts().items())
        print(f"{self.home.name}: {counts}", flush=True)
        yield from (f"no {what}: that feature was idle" for what in self.activity.idle())


class IdleEverything(Everything):
    """Some of the features are off."""

    activity_wait_s = 0

    def settings(self, node: Machine) -> dict[str, str]:
        off = ["log.cleaner", "shard.balance.connections", "auto.replica.rebalance"]
        return super().settings(node) | {f"{feature}.enable": "false" for feature in off}
