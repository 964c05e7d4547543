"""Every client reads through the gaps and the empty batches that compaction leaves."""

import pytest
from confluent_kafka import Producer
from harness.clients import each_client
from harness.segments import stored_batches
from harness.system import DEADLINE_S, now_ms, wait_for

pytestmark = pytest.mark.xdist_group("compacted")

SETTINGS = {"log.cleaner.backoff.ms": 100, "group.initial.rebalance.delay.ms": 0}
TOPIC = "compacted"
CODECS = ("none", "gzip")
OLD = "overwritten"
# (idempotent, keys), a batch each. An idempotent producer's last batch stays when it is emptied.
BATCHES = [
    (True, [OLD]),
    (True, ["a", OLD, OLD]),
    (True, [OLD, OLD]),
    (True, [OLD]),
    (False, [OLD, OLD]),
    (False, [OLD, "b", OLD, "c", OLD]),
    (False, [OLD]),
    (False, ["d", OLD]),
    (False, ["in the active segment"]),
]
KEYS = [key for _, keys in BATCHES for key in keys]
SURVIVORS = sorted((offset, key) for key, offset in {k: o for o, k in enumerate(KEYS)}.items())


@pytest.fixture(scope="module")
def compacted(shared_broker):
    config = {"cleanup.policy": "compact", "segment.ms": "60000", "min.cleanable.dirty.ratio": "0"}
    shared_broker.create_topic(TOPIC, len(CODECS), config)
    for partition, codec in enumerate(CODECS):
        started = now_ms() - 600_000
        for idempotent, keys in BATCHES:
            producer = Producer(
                {
                    "bootstrap.servers": shared_broker.address,
                    "enable.idempotence": idempotent,
                    "compression.type": codec,
                    "linger.ms": 60_000,
                }
            )
            producer.list_topics(TOPIC, DEADLINE_S)
            # The last batch is so much later that it rolls the segment.
            timestamp = now_ms() if keys is BATCHES[-1][1] else started
            for key in keys:
                producer.produce(TOPIC, key * 20, key, partition, timestamp=timestamp)
            assert producer.flush(DEADLINE_S) == 0

    for partition in range(len(CODECS)):

        def counts(partition=partition):
            return [batch.count for batch in stored_batches(shared_broker, TOPIC, partition)]

        wait_for("compaction", lambda: sum(counts()) == len(SURVIVORS))
        assert counts() == [0, 1, 0, 0, 2, 2, 1]
    return shared_broker


@each_client()
@pytest.mark.parametrize("fetch_bytes", [1 << 20, 61], ids=["whole", "batch-by-batch"])
def test_reads_a_compacted_topic_to_its_end(client, fetch_bytes, compacted):
    count = len(CODECS) * len(SURVIVORS)
    for rows in client.read(compacted, TOPIC, len(CODECS), count, fetch_bytes):
        assert [(offset, record.key) for offset, record in rows] == SURVIVORS
