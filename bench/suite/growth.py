"""Measures one Hayase shard as partitions, connections and the log grow, one at a time.

Every row gets `unbatched` at a fixed rate, and then idles. The broker is killed and
restarted, and then stopped and restarted, both times with its files out of the page cache. Each
restart must find every record. The last rows have far more segments than they may open files.
"""

import argparse
import json
import os
import resource
import time
from dataclasses import dataclass

from launcher.system import Failure, run

from .brokers import Brokers, hayase
from .host import MIB
from .session import (
    Session,
    amount,
    cpu_us_per_record,
    main,
    make_parser,
    rate,
    table,
    workload_file,
)

TOPIC = "growth"
RATE = 20_000
KEYS = 10_000_000
# Twenty records for each partition, so that chance leaves none empty.
FILL_BYTES = 2000
# The broker frees its buffers within four seconds of a load.
SETTLE_S, IDLE_S = 5, 3


@dataclass
class Point:
    name: str
    partitions: int = 16
    connections: int = 16
    log_mib: int = 0
    segment_mib: int = 1024
    open_files: int | None = None
    rate: int = RATE


COUNTS = [100, 1000, 10_000]
AXES = {
    "partitions": [Point(f"{count:,} partitions", partitions=count) for count in COUNTS],
    "connections": [Point(f"{count:,} connections", connections=count) for count in COUNTS],
    "log": [
        Point(f"{mib:,} MiB of log", partitions=4, log_mib=mib, segment_mib=32)
        for mib in (400, 4000)
    ],
    "files": [
        Point(
            "1,000 segments, 256 files", partitions=4, log_mib=1000, segment_mib=1, open_files=256
        ),
        # Most of these open and close a file for each write.
        Point("1,000 partitions, 256 files", partitions=1000, open_files=256, rate=500),
    ],
}
HEADER = [
    *["", "Records/s", "CPU µs a record", "RSS MiB", "Open files", "Idle CPU %"],
    *["Restart after kill -9, s", "MiB read", "After a clean stop, s", "MiB read"],
]


def records_held(broker: Brokers) -> int:
    described = run(broker.hayase, "topic", "describe", TOPIC, "--json", "-b", broker.bootstrap)
    return sum(partition["end_offset"] or 0 for partition in json.loads(described)["partitions"])


def cold_start(broker: Brokers, records: int) -> list[float]:
    """The seconds until a first request is served, and the MiB read from the disk meanwhile."""
    broker.session.sync()
    for folder, _, names in os.walk(broker.home):
        for name in names:
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    figures = [broker.launch(), broker.proc_number("io", "read_bytes") / MIB]
    if (held := records_held(broker)) != records:
        raise Failure(f"a restart found {held:,} of {records:,} records")
    return figures


def fill(session: Session, point: Point, name: str, target: list[str]) -> int:
    """Writes the log and reads it back, so that the load finds every partition in use."""
    if point.log_mib:
        workload, flags = "backlog", [f"--backlog={point.log_mib}MiB"]
    else:
        size = f"--max-bytes={point.partitions * FILL_BYTES}"
        workload, flags = "keyed", ["--producers=1", f"--keys={KEYS}", "--warmup=0s", size]
    report = session.bench(name, workload_file(workload), *target, *flags, "--duration=10min")
    return int(report["records_acked"])


def measure_point(session: Session, point: Point, name: str, duration: str) -> list[float]:
    with hayase(session, name, open_files=point.open_files) as broker:
        broker.launch()
        broker.create_topic(TOPIC, point.partitions, f"segment.bytes={point.segment_mib * MIB}")
        target = [*broker.flags(), f"--topic={TOPIC}"]
        records = fill(session, point, f"{name}-fill", target)
        load = [
            f"--producers={point.connections}",
            f"--rate={point.rate}",
            f"--duration={duration}",
        ]
        # The generator connects while it warms up.
        load += [f"--keys={KEYS}", f"--warmup={1000 + point.connections * 2 // 3}ms"]
        report = session.bench(name, workload_file("unbatched"), *target, *load)
        records += report["records_acked"]
        with broker.connections(point.connections):
            time.sleep(SETTLE_S)
            idle_percent = broker.idle_cpu_percent(IDLE_S)
            figures = [rate(report), cpu_us_per_record(report)]
            figures += [broker.rss_mib(), broker.open_files()]
        broker.kill()
        figures += [idle_percent, *cold_start(broker, records)]
        broker.nodes[0].stop()
        return [*figures, *cold_start(broker, records)]


def measure(session: Session, arguments: argparse.Namespace) -> str:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    rows = []
    for axis in arguments.axes or AXES:
        for index, point in enumerate(AXES[axis]):
            with session.step(point.name):
                figures = measure_point(session, point, f"{axis}-{index}", arguments.duration)
                rows.append([point.name, *map(amount, figures)])
    return (
        f"{table(HEADER, rows)}\nOne run each. The load is a fixed rate of requests with one "
        "100-byte record, spread over all partitions and connections (16 of each unless stated, "
        "and 4 partitions with a large log).\nMemory, files and idle CPU are from after the load, "
        "with as many connections open. The log's segments are of 32 MiB.\n"
    )


if __name__ == "__main__":
    parser = make_parser("growth", __doc__)
    parser.add_argument("axes", nargs="*", metavar="AXIS", help=f"(all: {', '.join(AXES)})")
    parser.add_argument("--duration", default="3s", metavar="TIME", help="of the load (3s)")
    arguments = parser.parse_args()
    if not set(arguments.axes) <= set(AXES):
        parser.error(f"the axes are {', '.join(AXES)}")
    main(parser, arguments, lambda session: measure(session, arguments))
