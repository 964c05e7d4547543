"""Every client reads through the gaps and the empty batches that compaction leaves."""

import pytest
from confluent_kafka import Producer
from harness.clients import KAFKA_GO, KAFKAJS, each_client
from harness.segments import stored_batches
from harness.system import DEADLINE_S, now_ms, wait_for

pytestmark = pytest.mark.xdist_group("compacted")

SETTINGS = {"log.cleaner.backoff.ms": 100, "group.initial.rebalance.delay.ms": 0}
CODECS = ("none", "gzip")
OLD = "overwritten"
# A batch is (idempotent, keys). An idempotent producer's last batch stays when it is emptied.
EMPTIED = (True, [OLD, OLD])
REMOVED = (False, [OLD, OLD])


class CompactedTopic:
    """A partition for each codec, compacted until its batches hold `counts` records."""

    def __init__(self, broker, name, first_batches, counts):
        self.broker, self.name = broker, name
        batches = first_batches + [(False, ["d", OLD]), (False, ["in the active segment"])]
        keys = [key for _, keys in batches for key in keys]
        self.survivors = sorted((o, key) for key, o in {k: o for o, k in enumerate(keys)}.items())

        config = {"cleanup.policy": "compact", "segment.ms": "60000"}
        broker.create_topic(name, len(CODECS), config | {"min.cleanable.dirty.ratio": "0.01"})
        for partition in range(len(CODECS)):
            # The last batch is so much later than the others that it rolls the segment.
            for batch in batches:
                self.write(partition, *batch, now_ms() - (0 if batch is batches[-1] else 600_000))
        for partition in range(len(CODECS)):
            wait_for("compaction", lambda p=partition: sum(self.counts(p)) == len(self.survivors))
            assert self.counts(partition) == counts + [2, 1]

    def write(self, partition, idempotent, keys, timestamp):
        producer = Producer(
            {
                "bootstrap.servers": self.broker.address,
                "enable.idempotence": idempotent,
                "compression.type": CODECS[partition],
                "linger.ms": 60_000,
            }
        )
        producer.list_topics(self.name, DEADLINE_S)
        for key in keys:
            producer.produce(self.name, key * 20, key, partition, timestamp=timestamp)
        assert producer.flush(DEADLINE_S) == 0

    def counts(self, partition):
        return [batch.count for batch in stored_batches(self.broker, self.name, partition)]

    def check_reader(self, client, fetch_bytes):
        count = len(CODECS) * len(self.survivors)
        for rows in client.read(self.broker, self.name, len(CODECS), count, fetch_bytes):
            assert [(offset, record.key) for offset, record in rows] == self.survivors


@pytest.fixture(scope="module")
def gaps(shared_broker):
    batches = [EMPTIED, (True, ["a", OLD, OLD]), EMPTIED, REMOVED]
    batches += [(False, [OLD, "b", OLD, "c", OLD]), REMOVED]
    return CompactedTopic(shared_broker, "gaps", batches, [0, 1, 0, 2])


@pytest.fixture(scope="module")
def runs(shared_broker):
    batches = [(True, ["a", OLD]), EMPTIED, EMPTIED, REMOVED, EMPTIED]
    return CompactedTopic(shared_broker, "runs", batches, [1, 0, 0, 0])


@each_client()
def test_reads_through_gaps_and_empty_batches(client, gaps):
    gaps.check_reader(client, fetch_bytes=1 << 20)


# kafka-go and KafkaJS cannot, from Apache Kafka either: see docs/compatibility.md.
@each_client(lambda client: client not in (KAFKA_GO, KAFKAJS))
def test_reads_through_fetches_that_hold_only_an_empty_batch(client, runs):
    runs.check_reader(client, fetch_bytes=61)
