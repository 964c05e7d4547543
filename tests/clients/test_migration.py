"""Kafka Connect runs MirrorMaker 2 from Kafka into Hayase, as docs/migration.md sets it up."""

import contextlib
import re
import urllib.request

from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import ConfigResource
from harness.brokers import Kafka
from harness.committed import CommittedReader, transact, transactional_producer
from harness.system import DEADLINE_S, ROOT, Process, free_port, now_ms, run, wait_for

SETTINGS = {
    "group.initial.rebalance.delay.ms": 0,
    "offsets.topic.num.partitions": 2,
    "transaction.state.log.num.partitions": 2,
}
TOPIC = "orders"
SYNCS = "mm2-offset-syncs.kafka.internal"
PARTITIONS = 3
CONFIG = {"cleanup.policy": "compact", "retention.ms": "123456789"}


class Connect:
    """One worker, with the page's files."""

    def __init__(self, source, target, home):
        self.address = f"127.0.0.1:{free_port()}"
        page = (ROOT / "docs/migration.md").read_text()
        page = page.replace("kafka:9092", source.address).replace("hayase:9092", target.address)
        page = page.replace("localhost:8083", self.address)
        worker, self.records, self.groups = re.findall(r"```\w+\n(.*?)```", page, re.S)
        (home / "connect.properties").write_text(worker)
        kafka = ["env", f"KAFKA_POM={ROOT / 'ci/mirror-pom.xml'}", ROOT / "ci/kafka"]
        run(*kafka, "classpath", timeout_s=None)
        command = [*kafka, "run", "org.apache.kafka.connect.cli.ConnectDistributed"]
        self.process = Process([*command, home / "connect.properties"], home / "connect.out")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()

    def call(self, path, body=None):
        url, headers = f"http://{self.address}/{path}", {"Content-Type": "application/json"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, body, headers), timeout=DEADLINE_S) as reply:
            return reply.read()

    def is_healthy(self):
        self.process.assert_running()
        with contextlib.suppress(OSError):
            return self.call("health")
        return False

    def add(self, connector):
        wait_for("Connect", self.is_healthy)
        self.call("connectors", connector.encode())


def orders(numbers):
    return [
        {
            "partition": number % PARTITIONS,
            "key": f"key-{number}",
            "value": f"value-{number}" if number % 7 else None,
            "headers": [("number", bytes([number % 256, 255]))],
            "timestamp": now_ms() - 1000 * number,
        }
        for number in numbers
    ]


def contents(reader, count):
    """The records, in order within each partition."""
    wait_for(f"{count} records", lambda: len(reader.read()) >= count)
    messages = sorted(reader.messages, key=lambda message: message.partition())
    return [(m.partition(), m.key(), m.value(), m.headers(), m.timestamp()) for m in messages]


def offsets_of(admin, group):
    futures = admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])
    partitions = futures[group].result(DEADLINE_S).topic_partitions
    return {each.partition: each.offset for each in partitions}


def ends_of(reader):
    return {message.partition(): message.offset() + 1 for message in reader.messages}


def commit(admin, group, offsets):
    partitions = [TopicPartition(TOPIC, index, offset) for index, offset in offsets.items()]
    futures = admin.alter_consumer_group_offsets([ConsumerGroupTopicPartitions(group, partitions)])
    assert not any(each.error for each in futures[group].result(DEADLINE_S).topic_partitions)


def test_mirror_maker_copies_records_settings_and_group_offsets(broker, tmp_path):
    with contextlib.ExitStack() as stack:
        kafka = stack.enter_context(Kafka(tmp_path, SETTINGS))
        kafka.create_topic(TOPIC, PARTITIONS, CONFIG)
        old, new, producer = kafka.admin(), broker.admin(), transactional_producer(kafka, "shop")
        transact(producer, TOPIC, orders(range(150)), commit=True)
        transact(producer, TOPIC, orders(range(1000, 1030)), commit=False)
        source = stack.enter_context(CommittedReader(kafka, TOPIC, PARTITIONS))
        contents(source, 150)
        commit(old, "lagging", ends_of(source))

        connect = stack.enter_context(Connect(kafka, broker, tmp_path))
        connect.add(connect.records)
        wait_for("the topic", lambda: TOPIC in new.list_topics(timeout=DEADLINE_S).topics)
        target = stack.enter_context(CommittedReader(broker, TOPIC, PARTITIONS))
        assert contents(target, 150) == contents(source, 150)
        lagging_at_most = ends_of(target)
        # MirrorMaker may skip offset syncs, and cannot translate an offset before all of them.
        syncs = stack.enter_context(CommittedReader(broker, SYNCS, 1))
        wait_for("the offset syncs", lambda: len({it.key() for it in syncs.read()}) == PARTITIONS)
        transact(producer, TOPIC, orders(range(150, 300)), commit=True)
        assert contents(target, 300) == contents(source, 300)

        assert len(new.list_topics(TOPIC, DEADLINE_S).topics[TOPIC].partitions) == PARTITIONS
        [described] = new.describe_configs([ConfigResource("topic", TOPIC)]).values()
        settings = described.result(DEADLINE_S)
        assert {key: settings[key].value for key in CONFIG} == CONFIG

        commit(old, "caught-up", ends_of(source))
        connect.add(connect.groups)
        wait_for("the group's offsets", lambda: offsets_of(new, "caught-up") == ends_of(target))
        wait_for("the other group's", lambda: len(offsets_of(new, "lagging")) == PARTITIONS)
        lagging = offsets_of(new, "lagging")
        assert all(lagging[index] <= end for index, end in lagging_at_most.items())

        # The clients move.
        connect.process.kill()
        transact(transactional_producer(broker, "shop"), TOPIC, orders([301]), commit=True)
        moved = stack.enter_context(CommittedReader(broker, TOPIC, PARTITIONS, "caught-up"))
        assert [record[1] for record in contents(moved, 1)] == [b"key-301"]
        assert not set(old.list_topics(timeout=DEADLINE_S).topics) - {
            TOPIC,
            "__consumer_offsets",
            "__transaction_state",
        }
