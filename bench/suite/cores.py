"""Measures the broker's CPU for a request whose partition is on another shard, against one whose
partition is on the connection's own shard. The broker has two shards, and the second shares its
core with the load.

With --sweep it gives the broker 1, 2, 4... cores instead, up to half of those allowed, and the
load the rest. That needs a larger server to mean anything.
"""

import argparse
import os
import re
import statistics
from typing import NamedTuple

from launcher.system import Failure, run, wait_for

from .brokers import Brokers, hayase, sockets_on
from .session import (
    Session,
    amount,
    cpu_us_per_record,
    main,
    make_parser,
    median,
    positive,
    rate,
    table,
    work,
    workload_file,
)

TARGETS = {"bulk": 1.15, "unbatched": 1.5}
# One topic is always spread over the shards, so the workloads' 16 partitions become 16 topics.
TOPICS = 16
SHAPES = {"bulk": ["--producers=1", "--in-flight=1"], "unbatched": ["--producers=4"]}
# More than the connections of any run.
BALLAST = 200
# Setting up takes about 2,000 messages. Even the shortest remote run adds a few hundred.
MOST_LOCAL_MESSAGES, LEAST_ADDED_MESSAGES = 3000, 200
# Producers, consumers and partitions for each core of a sweep.
PER_CORE = {"bulk": (2, 16, 16), "unbatched": (64, 1, 16)}


class Cost(NamedTuple):
    cpu_us: float
    records_per_sec: float
    # Between shards. They show where the requests went.
    messages: int


def run_placed(session: Session, workload: str, place: str, name: str, load: list[str]) -> Cost:
    """All of the load connects to one shard, and `place` says which topics it uses."""
    cores = [session.broker_core, session.load_core]
    with hayase(session, name, cores=cores) as broker:
        broker.launch()
        # A new partition goes to the shard with the fewest, so these alternate.
        for index in range(TOPICS):
            for stem in ["local", "remote"][:: 1 if cores == sorted(cores) else -1]:
                broker.create_topic(f"{stem}-{index}", 1)
        wait_until_closed(broker, 0)
        # So do connections. With half of them closed, one shard has the fewest for a long while.
        with broker.connections(2 * BALLAST) as ballast:
            for connection in ballast[cores != sorted(cores) :: 2]:
                connection.close()
            wait_until_closed(broker, BALLAST)
            shape = [f"--topic={place}", f"--topics={TOPICS}", "--consumers=1", *SHAPES[workload]]
            session.fill_page_cache(workload)
            report = session.bench(name, workload_file(workload), *broker.flags(), *shape, *load)
        # Deleting frees the disk for the next run.
        topics = [f"{place}-{index}" for index in range(TOPICS)]
        run(session.binary, "topic", "delete", "-b", broker.bootstrap, *topics)
        broker.nodes[0].stop()
        counted = re.search(r"stopping after .* (\d+) messages", broker.nodes[0].log.read_text())
    if not counted:
        raise Failure("the broker did not log its counters")
    return Cost(cpu_us_per_record(report), rate(report), int(counted[1]))


def wait_until_closed(broker: Brokers, left: int) -> None:
    def held() -> int:
        # Established, or closed by the client and not yet by the broker.
        return sum(state in ("01", "08") for state, _ in sockets_on(broker.nodes[0].address[1]))

    wait_for("connections to close", lambda: held() == left)


def check_placement(local: Cost, remote: Cost) -> None:
    """Setting up costs both the same number of messages. Only the remote run may add to them."""
    if (
        local.messages > MOST_LOCAL_MESSAGES
        or remote.messages - local.messages < LEAST_ADDED_MESSAGES
    ):
        counts = f"{local.messages:,} when local and {remote.messages:,} when remote"
        raise Failure(f"the placement did not hold: shards exchanged messages, {counts}")


def across_shards(session: Session, workloads: list[str], rounds: int, load: list[str]) -> str:
    rows = []
    for workload in workloads:
        with session.step(workload):
            costs: dict[str, list[Cost]] = {"local": [], "remote": []}
            for number in range(1, rounds + 1):
                for place in list(costs)[:: 1 if number % 2 else -1]:
                    name = f"{workload}-{place}-{number}"
                    costs[place].append(run_placed(session, workload, place, name, load))
                check_placement(costs["local"][-1], costs["remote"][-1])
            columns = [map(statistics.median, zip(*runs, strict=True)) for runs in costs.values()]
            cpu_us, rates, messages = zip(*columns, strict=True)
            ratio, bound = cpu_us[1] / cpu_us[0], TARGETS[workload]
            verdict = [f"at most {bound:g}", "yes" if ratio <= bound else "**no**", f"{ratio:.2f}"]
            rows.append([workload, *verdict, *map(amount, [*cpu_us, *rates, *messages])])
    measures = ["CPU µs a record", "records/s", "messages"]
    header = ["Workload", "Target", "Met", "Remote ÷ local"]
    header += [f"{place} {measure}" for measure in measures for place in ("Local", "Remote")]
    return (
        f"{table(header, rows, 3)}\nMedians of {rounds} runs. Messages are all that shards took "
        "from their inboxes, with the setting up.\nThe remote shard shares its core with the load, "
        "so compare CPU and not rates.\n"
    )


def sweep(session: Session, workloads: list[str], rounds: int, load: list[str]) -> str:
    allowed = sorted(os.sched_getaffinity(0))
    most = len(allowed) // 2
    counts = sorted({most, *(1 << power for power in range(most.bit_length()))})
    rows = []
    for workload in workloads:
        for count in counts:
            producers, consumers, partitions = (count * each for each in PER_CORE[workload])
            flags = [f"--producers={producers}", f"--consumers={consumers}"]
            flags += [f"--partitions={partitions}", f"--max-lag={256 * count}MiB"]
            flags += [f"--dir={session.data}", f"--broker-cores={count}", *load]
            with session.step(f"{workload} on {count} cores"):
                reports = []
                for number in range(1, rounds + 1):
                    name, file = f"{workload}-{count}-{number}", workload_file(workload)
                    session.fill_page_cache(workload)
                    reports.append(session.bench(name, file, *flags, cores=allowed[most:]))
                    session.sync()
                limits = ", ".join(sorted({report["limit"] for report in reports}))
                per_sec = median(reports, rate)
                figures = [per_sec, per_sec / count, median(reports, work)]
                rows.append([workload, limits, str(count), *map(amount, figures)])
    header = ["Workload", "Limit", "Cores", "Records/s", "Records/s a core", "Work"]
    return (
        f"{table(header, rows, 2)}\nMedians of {rounds} runs, with the load on cores "
        f"{allowed[most:]}. Only rows whose limit is the broker say how it scales.\n"
    )


def measure(session: Session, arguments: argparse.Namespace) -> str:
    load = [f"--duration={arguments.duration}", "--warmup=500ms"]
    load += [] if arguments.sweep else ["--max-bytes=2GiB"]
    how = sweep if arguments.sweep else across_shards
    return how(session, arguments.workloads or list(TARGETS), arguments.rounds, load)


if __name__ == "__main__":
    parser = make_parser("cores", __doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help="(bulk, unbatched)")
    add("--rounds", type=positive, default=5, metavar="N", help="runs of each kind (5)")
    add("--duration", default="1500ms", metavar="TIME", help="the measured time of a run (1500ms)")
    add("--sweep", action="store_true", help="sweep the number of cores")
    arguments = parser.parse_args()
    if not set(arguments.workloads) <= set(TARGETS):
        parser.error(f"the workloads are {' and '.join(TARGETS)}")
    main(parser, arguments, lambda session: measure(session, arguments))
