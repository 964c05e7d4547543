"""Every client writes with each of its codecs, and every client reads what all of them wrote."""

import contextlib

import pytest
from harness.clients import CLIENTS, CODECS, NULL, Record, each_client
from harness.segments import stored_batches
from harness.system import now_ms, require

pytestmark = pytest.mark.xdist_group("round-trip")

RECORDS = 40


def sample(client, codec):
    # kcat gives all records the same headers, and kafka-python and KafkaJS refuse null ones.
    headers = f"writer={client.name},codec={codec}"
    if client.name not in ("kafka-python", "kafkajs"):
        headers += ",nothing=NULL"
    minute_ago = now_ms() - 60_000
    return [
        Record(
            # Out of order, so that a batch's largest timestamp is not its last.
            timestamp=minute_ago + n * 7 % RECORDS,
            key=NULL if n % 5 == 1 else f"{client.name}-{n}",
            value=NULL if n % 5 == 3 else f"早瀬 {n} " + f"{codec} compresses this. " * (n + 10),
            headers=headers,
        )
        for n in range(RECORDS)
    ]


class Topic:
    """Has a partition for each codec, and knows what a reader must find in each."""

    def __init__(self, broker, timestamp_type, codecs):
        self.broker, self.timestamp_type, self.codecs = broker, timestamp_type, codecs
        self.name = "-".join([timestamp_type, *codecs])
        broker.create_topic(self.name, len(codecs), {"message.timestamp.type": timestamp_type})
        self.expected = [[] for _ in codecs]
        self.writes = {}

    def write(self, client):
        for partition, codec in enumerate(self.codecs):
            if codec not in client.codecs:
                continue
            records, started = sample(client, codec), now_ms()
            client.write(self.broker, self.name, records, codec, partition=partition)
            window = range(started, now_ms() + 1)
            keeps_time = self.timestamp_type == "CreateTime" and client.sets_timestamps
            for record in records:
                times = [record.timestamp] if keeps_time else window
                self.expected[partition].append((record, times))
            end = len(self.expected[partition])
            self.writes[client, partition] = range(end - RECORDS, end)

    def batches_by(self, client):
        for partition, codec in enumerate(self.codecs):
            offsets = self.writes.get((client, partition), ())
            stored = stored_batches(self.broker, self.name, partition)
            batches = [batch for batch in stored if batch.base_offset in offsets]
            assert sum(batch.count for batch in batches) == len(offsets)
            yield from ((partition, codec, batch) for batch in batches)

    def check_reader(self, client):
        count = sum(map(len, self.expected))
        seen = client.read(self.broker, self.name, len(self.codecs), count)
        for rows, wanted in zip(seen, self.expected, strict=True):
            assert [offset for offset, _ in rows] == list(range(len(wanted)))
            for (_, record), (sent, times) in zip(rows, wanted, strict=True):
                assert record[1:] == sent[1:]
                if client.reads_log_append_time or self.timestamp_type == "CreateTime":
                    assert record.timestamp in times


@pytest.fixture(scope="module")
def topics(shared_broker):
    """Topics that each installed client has written to. KafkaJS reads whole topics and has only
    gzip, so the other codecs are kept apart."""
    topics = [
        Topic(shared_broker, "CreateTime", CODECS[:2]),
        Topic(shared_broker, "CreateTime", CODECS[2:]),
        Topic(shared_broker, "LogAppendTime", CODECS[:2]),
    ]
    for client in CLIENTS:
        # A missing client's own tests report the skip.
        with contextlib.suppress(pytest.skip.Exception):
            for topic in topics:
                topic.write(client)
    return topics


@each_client()
def test_reads_what_all_clients_wrote(client, topics):
    for topic in topics:
        if set(topic.codecs) <= set(client.codecs):
            topic.check_reader(client)


@each_client()
def test_batches_are_stored_with_their_codec_and_timestamps(client, topics):
    require(*client.needs)
    stored_codecs = set()
    for topic in topics:
        for partition, codec, batch in topic.batches_by(client):
            # Some clients send a batch as it is when compressing would not shrink it.
            assert batch.codec == codec or (batch.codec == "none" and batch.count == 1)
            stored_codecs.add(batch.codec)
            assert batch.has_log_append_time == (topic.timestamp_type == "LogAppendTime")
            if client.sets_timestamps and not batch.has_log_append_time:
                sent = [topic.expected[partition][offset][0] for offset in batch.offsets]
                assert batch.max_timestamp == max(record.timestamp for record in sent)
    assert stored_codecs == set(client.codecs)
