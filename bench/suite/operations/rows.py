"""The operations, and what grows tenfold in each."""

from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import NamedTuple

from launcher.system import HOST, ROOT

from ..kafka import java_on
from ..session import workload_file
from .meter import Sample, measuring
from .run import Run

HEARTBEAT_MS = 100
CROWD_TOPICS, GROUPS_PER_TOPIC = 500, 10
CLIENTS = ["hayase", "kcat", "franz-go", "java"]


class Stage(Enum):
    """The brokers that an operation needs."""

    EMPTY = "one broker"
    CROWDED = "one broker with many topics and groups"
    PAIR = "two brokers"


class Row(NamedTuple):
    name: str
    # What is counted, and its two sizes.
    unit: str
    measure: Callable[[Run], Sample]
    stage: Stage = Stage.EMPTY
    # If so, it has no warm-up and one round.
    is_restart: bool = False


def franz_transactions(run: Run) -> Sample:
    return run.timed("transactions", partitions=3 * run.factor)


def own_transactions(run: Run) -> Sample:
    records, brokers = 10 * run.factor, run.brokers
    flags = [f"--transaction-records={records}", "--record-size=100", "--warmup=0s"]
    flags += ["--duration=5min", f"--max-bytes={run.scaled(4000) * records * 100}"]
    report = brokers.session.bench(
        f"{brokers.name}-{run.name}", workload_file("transactions"), *brokers.flags(), *flags
    )
    seconds = report["measured_secs"]
    transactions = report["records_per_sec"] * seconds / records
    return Sample(transactions, seconds, report["broker"]["cpu_secs"])


def commits(run: Run) -> Sample:
    return run.timed("commits", partitions=10 * run.factor)


def rebalances(protocol: str, run: Run) -> Sample:
    members = max(2, run.scaled(10) * run.factor)
    return run.timed("rebalances", protocol=protocol, members=members, heartbeat_ms=HEARTBEAT_MS)


def topics(run: Run) -> Sample:
    return run.timed("topics", deletes=True, partitions=10 * run.factor)


def list_offsets(run: Run) -> Sample:
    return run.timed("list-offsets", records=run.scaled(100_000) * run.factor)


def compaction(run: Run) -> Sample:
    return run.timed("compaction", records=run.scaled(100_000) * run.factor)


def catch_up(run: Run) -> Sample:
    return run.timed("catch-up", records=run.scaled(50_000) * run.factor)


def handshakes(run: Run) -> Sample:
    assert run.brokers.tls
    listener, ca = f"{HOST}:{run.brokers.tls_ports[1]}", run.brokers.tls.certificate
    return run.timed("connections", listener=listener, ca=ca, clients=4 * run.factor)


def logins(run: Run) -> Sample:
    listener = f"{HOST}:{run.brokers.sasl_ports[1]}"
    return run.timed("connections", listener=listener, clients=4 * run.factor)


def token_logins(run: Run) -> Sample:
    assert run.brokers.tls
    listener, token = f"{HOST}:{run.brokers.sasl_ports[1]}", run.brokers.tls.token
    return run.timed("connections", listener=listener, token=token, clients=4 * run.factor)


def broker_settings(run: Run) -> Sample:
    return run.timed("settings", clients=run.factor)


def follower_reads(run: Run) -> Sample:
    return run.timed("follower", size=10_000 * run.factor)


def round_trip(run: Run, count: int, size: int, batch: int, codec: str = "none") -> Sample:
    limit = f"max.message.bytes={2 * batch}"
    with run.lines(count, size, limit) as (written, read), measuring(run.brokers) as sample:
        run.execute(run.franz("write", codec=codec, batch=batch), source=written)
        run.execute(run.franz("read", count=count), sink=read)
        sample.units = count
    return sample


def compressed(codec: str, run: Run) -> Sample:
    return round_trip(run, run.scaled(60_000), 500, 16_384 * run.factor, codec)


def large_records(run: Run) -> Sample:
    size = 800_000 * run.factor
    return round_trip(run, run.scaled(200 // run.factor), size, size * 5 // 4)


def java_tool(run: Run, name: str, *arguments: object) -> list[object]:
    java = java_on(run.brokers.session.load_core, "-Xmx512m -XX:+UseSerialGC")
    target = ["--bootstrap-server", run.brokers.bootstrap, "--topic", run.topic]
    return [*java, ROOT / "ci/kafka", "run", f"org.apache.kafka.tools.{name}", *target, *arguments]


def writer(client: str, run: Run) -> list[object]:
    """Each has its defaults, with acks=all, idempotence and no compression."""
    target = ["-b", run.brokers.bootstrap]
    commands: dict[str, list[object]] = {
        "hayase": [run.brokers.session.binary, "produce", run.topic, *target],
        "kcat": ["kcat", "-P", "-t", run.topic, *target, "-X", "enable.idempotence=true"],
        "franz-go": run.franz("write"),
        # The tool lingers for a second, and the client by itself for 5 ms.
        "java": java_tool(run, "ConsoleProducer", "--command-property", "linger.ms=5"),
    }
    return commands[client]


def reader(client: str, run: Run, count: int) -> list[object]:
    target = ["-b", run.brokers.bootstrap]
    commands: dict[str, list[object]] = {
        "hayase": [run.brokers.session.binary, "consume", run.topic, *target, "-n", count],
        "kcat": ["kcat", "-C", "-q", "-t", run.topic, *target, "-c", count],
        "franz-go": run.franz("read", count=count),
        "java": java_tool(
            run, "consumer.ConsoleConsumer", "--from-beginning", "--max-messages", count
        ),
    }
    return commands[client]


def file_shape(run: Run) -> tuple[int, int]:
    """The number of lines, and their size."""
    return run.scaled(500_000 if run.factor == 1 else 100_000), 100 * run.factor


def produce(client: str, run: Run) -> Sample:
    count, size = file_shape(run)
    with run.lines(count, size) as (written, read):
        with measuring(run.brokers) as sample:
            run.execute(writer(client, run), source=written)
            sample.units = count
        run.execute(reader("franz-go", run, count), sink=read)
    return sample


def consume(client: str, run: Run) -> Sample:
    count, size = file_shape(run)
    with run.lines(count, size) as (written, read):
        run.execute(writer("franz-go", run), source=written)
        with measuring(run.brokers) as sample:
            run.execute(reader(client, run, count), sink=read)
            sample.units = count
    return sample


def crowd_size(run: Run) -> dict[str, int]:
    return {"to": run.scaled(CROWD_TOPICS) * run.factor, "groups": GROUPS_PER_TOPIC}


def metadata(run: Run) -> Sample:
    return run.timed("metadata", to=crowd_size(run)["to"], all=True)


def crowded_metadata(run: Run) -> Sample:
    return run.timed("metadata", to=crowd_size(run)["to"])


def crowded_topics(run: Run) -> Sample:
    return run.timed("topics", deletes=True, partitions=1)


def crowded_commits(run: Run) -> Sample:
    return run.timed("commits", partitions=10)


def crowded_transactions(run: Run) -> Sample:
    return run.timed("transactions", partitions=3)


def restart(is_clean: bool, run: Run) -> Sample:
    if is_clean:
        run.brokers.nodes[0].stop()
    run.brokers.kill()
    with measuring(run.brokers) as sample:
        run.brokers.launch()
        run.execute(run.franz("await-crowd", **crowd_size(run)))
        sample.units = 1
    return sample


CROWD = f"{CROWD_TOPICS} or {10 * CROWD_TOPICS:,} topics"
ROWS = [
    Row("transactions", "a transaction over 3 or 30 partitions", franz_transactions),
    Row("transactions-hayase", "a transaction of 10 or 100 records", own_transactions),
    Row("commits", "a commit of 10 or 100 offsets", commits),
    *(
        Row(f"rebalance-{name}", "a restart of one of 10 or 100 members", partial(rebalances, name))
        for name in ("classic", "consumer")
    ),
    Row("topics", "creating and deleting 10 or 100 partitions", topics),
    Row("list-offsets", "a search by time in 100k or 1M records", list_offsets),
    Row("compaction", "one of 100k or 1M records", compaction),
    Row("tls", "a connection, by 4 or 40 clients", handshakes),
    Row("scram", "a login, by 4 or 40 clients", logins),
    Row("oauth", "a login, by 4 or 40 clients", token_logins),
    Row("settings", "all settings of a broker, for 1 or 10 clients", broker_settings),
    *(
        Row(codec, "a record, in batches of 16 or 160 KiB", partial(compressed, codec))
        for codec in ("gzip", "snappy", "lz4", "zstd")
    ),
    Row("large", "a record of 0.8 or 8 MB", large_records),
    *(
        Row(f"{action.__name__}-{client}", "a line of 100 or 1,000 bytes", partial(action, client))
        for action in (produce, consume)
        for client in CLIENTS
    ),
    Row("catch-up", "one of 50k or 500k records of 1 KB", catch_up, Stage.PAIR),
    Row("follower", "a record of 10 or 100 KB, to a follower's reader", follower_reads, Stage.PAIR),
    Row("metadata", f"Metadata for all of {CROWD}", metadata, Stage.CROWDED),
    Row("crowded-metadata", f"Metadata for one of {CROWD}", crowded_metadata, Stage.CROWDED),
    Row("crowded-topics", f"`topics` of 1, beside {CROWD}", crowded_topics, Stage.CROWDED),
    Row("crowded-commits", f"`commits` of 10, beside {CROWD}", crowded_commits, Stage.CROWDED),
    Row(
        "crowded-transactions",
        f"`transactions` over 3, beside {CROWD}",
        crowded_transactions,
        Stage.CROWDED,
    ),
    Row("restart", f"a start with {CROWD}", partial(restart, True), Stage.CROWDED, True),
    Row("recovery", "the same after `kill -9`", partial(restart, False), Stage.CROWDED, True),
]
