"""The files of a partition are Kafka's: each broker's dump tool reads what the other wrote."""

import re
import subprocess

import pytest
from confluent_kafka import Producer
from harness.brokers import Kafka
from harness.clients import CODECS
from harness.committed import CommittedReader, transact, transactional_producer
from harness.segments import batches_in
from harness.system import DEADLINE_S, HAYASE, ROOT, kafka_classpath, now_ms, run, wait_for

SETTINGS = {"transaction.state.log.num.partitions": 1}
TOPIC = "files"
BATCHES_PER_CODEC = 30
RECORDS_PER_BATCH = 4
RECORDS = len(CODECS) * BATCHES_PER_CODEC * RECORDS_PER_BATCH


def fill_with_transactions(broker):
    """One is aborted at offsets 0-2, one committed at 3-4, and one left open at 5."""
    broker.create_topic("transactions", 1)
    producer = transactional_producer(broker, "writer")
    transact(producer, "transactions", [{"value": "aborted"}] * 2, commit=False)
    transact(producer, "transactions", [{"value": "committed"}], commit=True)
    producer.begin_transaction()
    producer.produce("transactions", "open")
    assert producer.flush(DEADLINE_S) == 0
    with CommittedReader(broker, "transactions", 1) as reader:
        assert [message.offset() for message in wait_for("the commit", reader.read)] == [3]
    return broker.data / "transactions-0"


def fill(broker):
    """Writes a few segments with every codec, stops the broker, and returns the folder."""
    broker.create_topic(TOPIC, 1, {"segment.ms": "250", "index.interval.bytes": "500"})
    start, offset = now_ms() - 60_000, 0
    for codec in CODECS:
        producer = Producer(
            {
                "bootstrap.servers": broker.address,
                "enable.idempotence": True,
                "compression.type": codec,
                "linger.ms": 60_000,
                "batch.num.messages": RECORDS_PER_BATCH,
            }
        )
        producer.list_topics(TOPIC, DEADLINE_S)
        for _ in range(BATCHES_PER_CODEC * RECORDS_PER_BATCH):
            value = f"value-{offset}-{'x' * 100}"
            producer.produce(TOPIC, value, f"key-{offset}", 0, timestamp=start + offset)
            offset += 1
        assert producer.flush(DEADLINE_S) == 0
    broker.stop()
    return broker.data / f"{TOPIC}-0"


def dump_log_segments(files, *options):
    """The tool reports mismatches on standard error, and exits 0 all the same."""
    kafka_classpath()
    command = [ROOT / "ci/kafka", "run", "org.apache.kafka.tools.DumpLogSegments", *options]
    command += ["--files", ",".join(map(str, sorted(files)))]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S)
    # It expects each file to begin at offset 0, and says so of Kafka's own segments too.
    complaints = re.sub(
        r"Non-consecutive offsets in .*\n  -1 is followed by \d+\n", "", done.stderr
    )
    assert (done.returncode, complaints) == (0, "")
    assert not re.search("invalid|mismatch|non-consecutive|isvalid: false", done.stdout, re.I)
    return done.stdout


def assert_lists_every_record(dump):
    listed = re.findall(r"key-(\d+)\b.*value-\1-x{100}", dump)
    assert listed == [str(offset) for offset in range(RECORDS)]


def test_kafkas_tool_verifies_our_files(broker):
    folder = fill(broker)
    logs = sorted(folder.glob("*.log"))
    batches = [batch for log in logs for batch in batches_in(log)]
    assert len(logs) == 3

    dump = dump_log_segments(logs, "--print-data-log")
    assert dump.count("isvalid: true") == len(batches)
    assert set(re.findall(r"compresscodec: (\w+)", dump)) == set(CODECS)
    assert_lists_every_record(dump)

    for suffix, entry_bytes, entry in [
        ("index", 8, "position: "),
        ("timeindex", 12, "timestamp: "),
    ]:
        files = list(folder.glob(f"*.{suffix}"))
        entries = sum(file.stat().st_size for file in files) // entry_bytes
        assert entries > 10 * len(logs)
        assert dump_log_segments(files).count(entry) == entries
    indexes = list(folder.glob("*.index"))
    assert dump_log_segments(indexes, "--index-sanity-check").count("passed sanity") == len(logs)

    dump = dump_log_segments([folder / f"{RECORDS:020}.snapshot"])
    producers = re.findall(r"producerId: (\d+) .*lastSequence: (\d+) lastOffset: (\d+)", dump)
    last_batches = {batch.producer_id: batch for batch in batches}.values()
    assert sorted(tuple(map(int, producer)) for producer in producers) == sorted(
        (b.producer_id, b.base_sequence + b.last_offset_delta, b.offsets[-1]) for b in last_batches
    )
    assert len(producers) == len(CODECS)


def test_kafkas_tool_reads_our_markers_aborts_and_open_transactions(broker):
    folder = fill_with_transactions(broker)
    broker.stop()
    files = [
        file for suffix in ("log", "txnindex", "snapshot") for file in folder.glob(f"*.{suffix}")
    ]
    dump = dump_log_segments(files, "--print-data-log")
    assert re.findall(r"offset: (\d+) .*endTxnMarker: (\w+)", dump) == [
        ("2", "ABORT"),
        ("4", "COMMIT"),
    ]
    assert "firstOffset: 0 lastOffset: 2 lastStableOffset: 3" in dump
    assert re.search(r"coordinatorEpoch: \d+ currentTxnFirstOffset: OptionalLong\[5\]", dump)


@pytest.mark.hayase_only
def test_dump_log_reads_kafkas_files(tmp_path):
    with Kafka(tmp_path, SETTINGS) as kafka:
        transactions = fill_with_transactions(kafka)
        folder = fill(kafka)
        dump = run(HAYASE, "dump-log", transactions)
        assert re.findall(r"marker: (\w+)", dump) == ["ABORT", "COMMIT"]
        assert "first offset: 0 last offset: 2 last stable offset: 3" in dump
        assert "transaction start: 5" in dump
        assert_lists_every_record(run(HAYASE, "dump-log", *sorted(folder.glob("*.log"))))
        # It exits with 1 if it finds a fault.
        verified = run(HAYASE, "dump-log", "--verify", folder)
        for suffix in ("log", "index", "timeindex", "snapshot"):
            files = list(folder.glob(f"*.{suffix}"))
            assert files and all(file.name in verified for file in files)
