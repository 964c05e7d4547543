"""Brokers on loopback that reach the store through a proxy, and a tiered topic on them."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from pathlib import Path
from socket import create_server

from chaos import wire
from chaos.cluster import Cluster
from chaos.load import java_driver
from launcher.node import Node, hayase_command
from launcher.system import DEADLINE_S, HOST, ROOT, Failure, free_port, run
from migration.admin import Admin, Writer
from migration.check import require_none

from .objects import RemotePartition
from .proxy import Proxy
from .store import BROKER_SETTINGS, Bucket, seaweedfs, with_store
from .tiers import Tiers, metric, tiers

VALUE_BYTES = 8000
# Above the 8 MiB of one part, so that a full segment needs a multipart upload.
SEGMENT_BYTES = 9 << 20
RECORDS_PER_SEGMENT = SEGMENT_BYTES // VALUE_BYTES
TOPIC_SETTINGS = [
    "remote.storage.enable=true",
    f"segment.bytes={SEGMENT_BYTES}",
    "local.retention.bytes=1",
    "retention.ms=-1",
]
# The broker gives up a request to the store after 30 s. What ends sooner has not waited for that.
PROMPT_S = 25
Log = list[tuple[int, str]]


class Site:
    """What a scenario's clusters share."""

    def __init__(self, binary: Path, home: Path, stack: contextlib.ExitStack) -> None:
        self.binary, self.home, self.stack = binary, home, stack
        store = stack.enter_context(seaweedfs(home / "store", home / "store.log"))
        self.bucket = Bucket(store)
        self.proxy = Proxy(create_server((HOST, 0)), store, stack)


class Deployment(Cluster):
    def __init__(self, site: Site, name: str, count: int) -> None:
        ids, home = range(1, count + 1), site.home
        nodes = [Node(id, (HOST, free_port()), home / f"{name}-{id}.log") for id in ids]
        super().__init__(site.binary, nodes)
        self.site, self.http_ports = site, {id: free_port() for id in ids}
        voters = {"controller.quorum.voters": ",".join(f"{id}@{HOST}:{free_port()}" for id in ids)}
        for node in nodes:
            settings = BROKER_SETTINGS | (voters if count > 1 else {})
            settings |= {"node.id": str(node.id), "group.initial.rebalance.delay.ms": "0"}
            settings["http.address"] = f"{HOST}:{self.http_ports[node.id]}"
            serve = hayase_command(site.binary, node.address, node.log.with_suffix(""), settings, 2)
            node.command = [*with_store(site.proxy.port), *serve]
        site.stack.callback(self.kill)
        self.start(nodes)
        self.admin = Admin(self.bootstrap)

    def command(self, *arguments: object) -> str:
        return run(self.hayase, *arguments, "-b", self.bootstrap)

    def metric(self, name: str, label: str = "") -> float:
        return sum(metric(self.http_ports[node.id], name, label) for node in self.running())

    def logged(self) -> str:
        return "".join(node.log.read_text(errors="replace") for node in self.nodes)

    def restart(self) -> None:
        """This also empties the caches."""
        self.kill()
        self.start(self.nodes)
        self.wait_until_whole()


class Topic:
    """It remembers what was written, to compare with what clients read."""

    def __init__(self, cluster: Deployment, name: str, logs: list[Log]) -> None:
        self.cluster, self.name, self.logs = cluster, name, logs
        self.partitions = range(len(logs))

    @classmethod
    def create(cls, cluster: Deployment, name: str, partitions: int = 1) -> "Topic":
        cluster.create_topic(name, partitions, *TOPIC_SETTINGS)
        return cls(cluster, name, [[] for _ in range(partitions)])

    def write(self, segments: float, is_aborted: bool | None = None) -> None:
        """To each partition, and in a transaction if `is_aborted` is given."""
        own = {} if is_aborted is None else {"transactional.id": self.name}
        writer = Writer(self.cluster.bootstrap, {"enable.idempotence": True, **own})
        count, producer = int(segments * RECORDS_PER_SEGMENT), writer.producer
        if own:
            producer.init_transactions(DEADLINE_S)
            producer.begin_transaction()
        for partition, log in enumerate(self.logs):
            values = [random.randbytes(VALUE_BYTES // 2).hex() for _ in range(count)]
            for value in values:
                producer.produce(self.name, value, partition=partition)
            writer.flush(PROMPT_S)
            if not is_aborted:
                log += enumerate(values, (writer.offsets[self.name, partition] or 0) + 1 - count)
        if own:
            (producer.abort_transaction if is_aborted else producer.commit_transaction)(DEADLINE_S)

    def leader(self, partition: int = 0) -> Node:
        view = wire.metadata(self.cluster.running()[0].address)
        return self.cluster.nodes[view[self.name, partition].leader - 1]

    def tiers(self, partition: int = 0) -> Tiers:
        def probe() -> Tiers:
            return tiers(self.leader(partition).address, self.name, partition)

        return self.cluster.wait_for(f"the offsets of {self.name}-{partition}", probe)

    def lag_bytes(self) -> float:
        return self.cluster.metric("hayase_remote_copy_lag_bytes", f'topic="{self.name}"')

    def wait_until_tiered(self) -> None:
        """Until each closed segment is in the store, and no longer on its leader's disk."""

        def is_tiered(partition: int) -> bool:
            now = self.tiers(partition)
            return now.end - RECORDS_PER_SEGMENT <= now.local_start == now.remote_end > 0

        what = f"the closed segments of {self.name} to leave the disks"
        self.cluster.wait_for(what, lambda: all(map(is_tiered, self.partitions)))

    def remote(self, partition: int = 0) -> RemotePartition:
        return RemotePartition(self.cluster.site.bucket, self.name, partition)

    def wait_until_swept(self, allows_empty_uploads: bool = False) -> None:
        """A broker cannot abort a multipart upload whose id it never got. That has no parts."""
        faults: list[str] = []

        def is_swept() -> bool:
            uploads = self.cluster.site.bucket.unfinished_uploads()
            faults[:] = [
                fault for index in self.partitions for fault in self.remote(index).faults()
            ]
            faults.extend(
                f"unfinished upload: {key} has {parts} parts"
                for key, parts in uploads
                if parts or not allows_empty_uploads
            )
            return not faults

        try:
            self.cluster.wait_for("the sweep of the bucket", is_swept)
        except Failure:
            require_none("the bucket was not swept", faults)
            raise

    def delete(self) -> None:
        self.cluster.command("topic", "delete", self.name)

    def wait_until_removed(self) -> None:
        bucket, folder = self.cluster.site.bucket, f"{self.name}/"

        def is_removed() -> bool:
            uploads = [key for key, _ in bucket.unfinished_uploads() if key.startswith(folder)]
            return not uploads and not bucket.sizes(folder)

        self.cluster.wait_for(f"the removal of all objects and uploads of {self.name}", is_removed)

    def check_with_librdkafka(self) -> None:
        logs = self.cluster.admin.fetch([(self.name, p) for p in self.partitions], "read_committed")
        found = {
            partition: [(record.offset, (record.value or b"").decode()) for record in log]
            for (_, partition), log in logs.items()
        }
        require_none(f"librdkafka misread {self.name}", self.differences(found))

    def check_with_java(self) -> None:
        driver = java_driver(ROOT / "tests/clients/drivers/java/Driver.java")
        options = [f"partitions={len(self.logs)}", f"count={sum(map(len, self.logs))}"]
        read = ["read", self.cluster.bootstrap, self.name, *options, f"fetch_bytes={1 << 20}"]
        found: dict[int, Log] = {partition: [] for partition in self.partitions}
        for line in run("timeout", DEADLINE_S, *driver, *read).splitlines():
            _, partition, offset, _time, _key, value, _headers = line.split("\t")
            found[int(partition)].append((int(offset), value))
        require_none(f"Java's consumer misread {self.name}", self.differences(found))

    def differences(self, found: Mapping[int, Log]) -> Iterator[str]:
        for partition, log in enumerate(self.logs):
            written, read = set(log), set(found[partition])
            for kind, records in ("lost", written - read), ("invented", read - written):
                yield from (f"{kind}: offset {at} of partition {partition}" for at, _ in records)
            if written == read and log != found[partition]:
                yield f"reordered: partition {partition}, or it has duplicates"
