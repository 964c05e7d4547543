"""Measures tiered storage on one shard, against SeaweedFS on loopback.

backlog   a remote backlog's read beside a bare parallel download, and live writes during each
upload    the broker's CPU for `bulk`, with and without uploading every record
replica   the time to add a replica, at one and at ten times the history
"""

import argparse
import contextlib
import itertools
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from chaos import wire
from chaos.check import segments
from launcher.system import DEADLINE_S, HOST, Failure, free_port, run
from tiering.store import BROKER_SETTINGS, Bucket, seaweedfs, weed, with_store
from tiering.tiers import Tiers, metric, tiers

from .brokers import Brokers, hayase
from .host import MIB
from .session import (
    Report,
    Session,
    amount,
    build_release,
    main,
    make_parser,
    positive,
    table,
    workload_file,
)

TOPIC, LIVE_TOPIC = "history", "live"
BACKLOG_PARTITIONS, BULK_PARTITIONS = 4, 16
# The size of the broker's chunks, and how many it reads ahead.
RANGE_BYTES, DOWNLOADS = 4 * MIB, 12
WARM_UP_S = 1
TIERED = "remote.storage.enable=true"
HEADER = ["Measure", "Beside", "Figure", "The other", "Ratio", "Each round", "Target"]
IN_NAMESPACE = "HAYASE_BENCH_NAMESPACE"
READS = itertools.count(1)
Row = list[str]


def row(measure: str, beside: str, ours: list[float], other: list[float], target: str = "") -> Row:
    ratios = [a / b for a, b in zip(ours, other, strict=True)]
    medians = [amount(statistics.median(figures)) for figures in (ours, other)]
    each = " ".join(f"{ratio:.2f}" for ratio in ratios)
    return [measure, beside, *medians, f"{statistics.median(ratios):.2f}", each, target]


class Rig:
    """Brokers with a new store, which are all deleted at the end."""

    def __init__(self, session: Session, brokers: Brokers, store: wire.Address) -> None:
        self.session, self.brokers, self.store = session, brokers, store
        self.leader, self.http_port = brokers.nodes[0], free_port()
        for node in brokers.nodes:
            node.command = [*with_store(store[1]), *node.command]
        self.leader.command = [*self.leader.command, f"--http={HOST}:{self.http_port}"]
        brokers.launch()
        brokers.wait_until_all_serve()

    def bench(self, name: str, workload: str, topic: str, *flags: str) -> Report:
        flags = (*self.brokers.flags(), f"--topic={topic}", *flags)
        return self.session.bench(f"{self.brokers.name}-{name}", workload_file(workload), *flags)

    def write(self, topic: str, mib: int, *flags: str) -> Report:
        size = [f"--max-bytes={mib}MiB", "--warmup=0s", "--duration=10min"]
        return self.bench(f"write-{topic}", "bulk", topic, *size, *flags)

    def alter(self, topic: str, setting: str) -> None:
        brokers = self.brokers
        run(brokers.hayase, "topic", "alter", topic, f"--config={setting}", "-b", brokers.bootstrap)

    def upload_rest(self, topic: str, partitions: int, is_done: Callable[[Tiers], bool]) -> None:
        """Has the active segments closed, and waits until each partition is uploaded and done."""
        self.alter(topic, "segment.ms=1")

        def probe(partition: int) -> bool:
            now = tiers(self.leader.address, topic, partition)
            return now.remote_end == now.end and is_done(now)

        for partition in range(partitions):
            self.brokers.wait_for(f"the uploads of {topic}", partial(probe, partition))


def enter_network_namespace(binary: Path | None) -> None:
    """Starts this command again in a namespace of its own, whose loopback it may slow down."""
    if not os.environ.get(IN_NAMESPACE):
        # Nothing can be fetched in there.
        weed()
        flags = [*sys.argv[1:], f"--binary={binary or build_release()}"]
        command = ["unshare", "--net", sys.executable, "-m", "suite.tiering", *flags]
        os.execvpe(command[0], command, os.environ | {IN_NAMESPACE: "1"})
    run("ip", "link", "set", "lo", "up")


@contextlib.contextmanager
def link_from(store: wire.Address, mbit: int | None) -> Iterator[None]:
    """Limits what the store sends, as a network would."""
    if not mbit:
        yield
        return

    def tc(command: str) -> None:
        run("tc", *command.split())

    tc("qdisc add dev lo root handle 1: htb")
    tc(f"class add dev lo classid 1:1 htb rate {mbit}mbit burst 256k cburst 256k")
    tc(f"filter add dev lo u32 match ip sport {store[1]} 0xffff flowid 1:1")
    try:
        yield
    finally:
        tc("qdisc del dev lo root")


@contextlib.contextmanager
def rig(session: Session, arguments: argparse.Namespace, name: str, count: int) -> Iterator[Rig]:
    home, core = session.data / f"{name}-store", arguments.store_core
    pinned = ["taskset", "--cpu-list", session.load_core if core is None else core]
    # A real store is on other machines, and never makes a client wait for its core.
    pinned += ["chrt", "--idle", "0"]
    with hayase(session, name, count, settings=BROKER_SETTINGS) as brokers:
        with (
            seaweedfs(home, session.out / f"{name}-store.log", pinned) as store,
            link_from(store, arguments.store_mbit),
        ):
            yield Rig(session, brokers, store)
        shutil.rmtree(home)


def download(rig: Rig, seconds: float) -> float:
    """MiB/s, on the broker's core, for at most so long. The bytes are neither checked nor kept."""
    sizes = {key: size for key, size in Bucket(rig.store).sizes().items() if key.endswith(".log")}
    ranges = [(key, at) for key, size in sizes.items() for at in range(0, size, RANGE_BYTES)]
    pending, began = iter(ranges), time.monotonic()

    def work(_: int) -> int:
        os.sched_setaffinity(0, {rig.session.broker_core})
        bucket, buffer, total = Bucket(rig.store), bytearray(RANGE_BYTES), 0
        while time.monotonic() < began + seconds and (wanted := next(pending, None)):
            key, at = wanted
            headers = {"Range": f"bytes={at}-{at + RANGE_BYTES - 1}"}
            total += bucket.request("GET", key, headers=headers).readinto(buffer)
        return total

    with ThreadPoolExecutor(DOWNLOADS) as pool:
        return sum(pool.map(work, range(DOWNLOADS))) / MIB / (time.monotonic() - began)


def consume(rig: Rig, seconds: float) -> float:
    """MiB/s of a reader from the topic's start, for at most so long."""
    flags = ["--producers=0", "--rate=0", "--warmup=0s", f"--duration={seconds * 1000:.0f}ms"]
    # Told the broker's directory, a run would end with a sync of that disk, and so of the cache.
    flags += [f"--bootstrap-server={rig.brokers.bootstrap}", f"--topic={TOPIC}"]
    report = rig.session.bench(f"read-{next(READS)}", workload_file("backlog-none"), *flags)
    return float(report["consumed_mib_per_sec"])


def empty_cache(rig: Rig) -> None:
    rig.leader.stop()
    rig.brokers.launch()
    rig.brokers.wait_until_whole()
    rig.session.sync()


def live(
    rig: Rig, arguments: argparse.Namespace, name: str, read: Callable[[float], float] | None
) -> tuple[float, float]:
    """The produce p99 in ms while `read` is repeated, and the rate of its first, cold, pass."""
    flags = [f"--rate={arguments.live_rate}", f"--warmup={WARM_UP_S}s"]
    flags.append(f"--duration={arguments.seconds}s")
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(rig.bench, name, "backlog-none", LIVE_TOPIC, *flags)
        end, rates = time.monotonic() + WARM_UP_S + arguments.seconds, []
        time.sleep(WARM_UP_S / 2)
        while read and not writing.done():
            rates.append(read(max(1, end - time.monotonic())))
    return writing.result()["produce_latency_us"]["p99"] / 1000, rates[0] if rates else 0


def backlog(session: Session, arguments: argparse.Namespace) -> list[Row]:
    figures: dict[str, list[float]] = {}
    with rig(session, arguments, "backlog", 1) as it:
        settings = [TIERED, f"segment.bytes={segment_bytes(arguments)}", "local.retention.bytes=1"]
        it.brokers.create_topic(TOPIC, BACKLOG_PARTITIONS, *settings)
        it.brokers.create_topic(LIVE_TOPIC, BULK_PARTITIONS)
        it.write(TOPIC, arguments.mebibytes, "--consumers=0")
        it.upload_rest(TOPIC, BACKLOG_PARTITIONS, lambda now: now.local_start > 0)
        it.alter(TOPIC, "local.retention.bytes=0")
        it.upload_rest(TOPIC, BACKLOG_PARTITIONS, lambda now: now.local_start == now.end)
        session.sync()
        for number in range(arguments.rounds):
            readers: dict[str, Callable[[float], float]] = {
                "bare": partial(download, it),
                "read": partial(consume, it),
            }
            empty_cache(it)
            calm_p99, _ = live(it, arguments, f"calm-{number}", None)
            figures.setdefault("calm p99", []).append(calm_p99)
            for name in sorted(readers, reverse=bool(number % 2)):
                empty_cache(it)
                figures.setdefault(name, []).append(readers[name](arguments.seconds))
                if name == "read" and not metric(
                    it.http_port, "hayase_remote_downloaded_bytes_total"
                ):
                    raise Failure("the backlog did not come from the store")
                empty_cache(it)
                p99, rate = live(it, arguments, f"beside-{name}-{number}", readers[name])
                figures.setdefault(f"{name} p99", []).append(p99)
                figures.setdefault(f"{name} live", []).append(rate)
    bare, calm, p99_ms = "a bare download", "no reader", "Live produce p99 during"
    return [
        row("Remote backlog, MiB/s", bare, figures["read"], figures["bare"], "≥ 0.8"),
        row("The same with live writes", bare, figures["read live"], figures["bare live"], "≥ 0.8"),
        row(f"{p99_ms} that, ms", calm, figures["read p99"], figures["calm p99"], "≤ 1.5"),
        row(f"{p99_ms} the bare download, ms", calm, figures["bare p99"], figures["calm p99"]),
    ]


def segment_bytes(arguments: argparse.Namespace) -> int:
    """Each partition of `bulk` closes a segment or two while it is written."""
    return int(max(1, arguments.mebibytes // BULK_PARTITIONS // 2) * MIB)


def upload(session: Session, arguments: argparse.Namespace) -> list[Row]:
    costs: dict[bool, list[float]] = {False: [], True: []}
    for number in range(arguments.rounds):
        with rig(session, arguments, f"upload-{number}", 1) as it:
            for is_tiered in sorted(costs, reverse=bool(number % 2)):
                topic = "tiered" if is_tiered else "untiered"
                settings = [f"segment.bytes={segment_bytes(arguments)}", *[TIERED] * is_tiered]
                it.brokers.create_topic(topic, BULK_PARTITIONS, *settings)
                session.fill_page_cache("bulk")
                [before] = it.brokers.cpu_seconds()
                records = it.write(topic, arguments.mebibytes)["records_acked"]
                if is_tiered:
                    it.upload_rest(topic, BULK_PARTITIONS, lambda _: True)
                # A record has 1 KiB.
                costs[is_tiered].append((it.brokers.cpu_seconds()[0] - before) / records * MIB)
                session.sync()
    return [row("`bulk`, tiered: CPU-s a GiB", "untiered", costs[True], costs[False], "≤ 1.25")]


def set_replicas(it: Rig, topic: str, replicas: list[int]) -> float:
    """The seconds until they are the ISR."""
    began = time.monotonic()
    wire.reassign(it.leader.address, topic, [replicas])
    while (state := wire.metadata(it.leader.address)[topic, 0]).isr != set(replicas) or (
        list(state.replicas) != replicas
    ):
        if time.monotonic() > began + DEADLINE_S:
            raise Failure(f"{topic} did not move to {replicas}")
        time.sleep(0.005)
    return time.monotonic() - began


def replica(session: Session, arguments: argparse.Namespace) -> list[Row]:
    sizes = {"short": max(1, arguments.mebibytes // 10), "long": arguments.mebibytes}
    local_bytes = max(1, sizes["short"] // 2) * MIB
    settings = [TIERED, f"local.retention.bytes={local_bytes}"]
    settings.append(f"segment.bytes={max(MIB, local_bytes // 10)}")
    seconds: dict[str, list[float]] = {topic: [] for topic in sizes}
    copied: dict[str, list[float]] = {topic: [] for topic in sizes}
    with rig(session, arguments, "replica", 2) as it:

        def stored_bytes(index: int, topic: str) -> int:
            folder = it.brokers.data_dir(it.brokers.nodes[index]) / f"{topic}-0"
            return sum(file.stat().st_size for file in segments(folder))

        def is_trimmed(topic: str, _: Tiers) -> bool:
            return stored_bytes(0, topic) <= local_bytes + max(MIB, local_bytes // 10)

        for topic in sizes:
            it.brokers.create_topic(topic, 1, *settings)
        for topic, mib in sizes.items():
            set_replicas(it, topic, [1])
            it.write(topic, mib, "--consumers=0")
            it.upload_rest(topic, 1, partial(is_trimmed, topic))
        for number in range(arguments.rounds):
            for topic in sorted(sizes, reverse=bool(number % 2)):
                session.sync()
                seconds[topic].append(set_replicas(it, topic, [1, 2]))
                copied[topic].append(stored_bytes(1, topic) / MIB)
                set_replicas(it, topic, [1])
                it.brokers.wait_for("the removal", lambda: not stored_bytes(1, topic))  # noqa: B023
    measure, beside = f"Adding a replica of {sizes['long']:,} MiB", f"{sizes['short']:,} MiB"
    return [
        row(f"{measure}, s", beside, seconds["long"], seconds["short"], "about 1"),
        row(f"{measure}, MiB copied", beside, copied["long"], copied["short"]),
    ]


PARTS = {part.__name__: part for part in (backlog, upload, replica)}


def measure(session: Session, arguments: argparse.Namespace) -> str:
    rows: list[Row] = []
    for name in arguments.parts or PARTS:
        with session.step(name):
            rows += PARTS[name](session, arguments)
    where = "the load's core" if arguments.store_core is None else f"core {arguments.store_core}"
    if arguments.store_mbit:
        where += f", behind {arguments.store_mbit:,} Mbit/s"
    return (
        f"{table(HEADER, rows, 2)}\nMedians of {arguments.rounds} rounds, with "
        f"{arguments.mebibytes:,} MiB of history and {arguments.live_rate:,} live records/s. "
        f"SeaweedFS ran on {where}, without TLS.\n"
    )


if __name__ == "__main__":
    parser = make_parser("tiering", __doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"(all: {', '.join(PARTS)})")
    add("--mebibytes", type=positive, default=1500, metavar="N", help="of history (1500)")
    add("--rounds", type=positive, default=3, metavar="N", help="(3)")
    add("--seconds", type=positive, default=3, metavar="N", help="of a run of live writes (3)")
    add("--live-rate", type=positive, default=20_000, metavar="N", help="records/s (20000)")
    add("--store-core", type=int, metavar="N", help="for SeaweedFS (that of the load)")
    add("--store-mbit", type=positive, metavar="N", help="the store's link, as root (no limit)")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if arguments.store_mbit:
        enter_network_namespace(arguments.binary)
    main(parser, arguments, lambda session: measure(session, arguments))
