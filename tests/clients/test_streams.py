"""Kafka Streams with `exactly_once_v2`, on three brokers."""

import contextlib
import random
import shutil
from collections import Counter, defaultdict

from confluent_kafka import Producer
from harness.clients import SHORT_LIVED, java_classpath
from harness.committed import CommittedReader
from harness.system import DEADLINE_S, Process, require, wait_for

SETTINGS = {
    "group.initial.rebalance.delay.ms": 0,
    "offsets.topic.num.partitions": 3,
    "offsets.topic.replication.factor": 3,
    "transaction.state.log.num.partitions": 3,
    "transaction.state.log.replication.factor": 3,
    "default.replication.factor": 3,
    "min.insync.replicas": 2,
    # The whole changelog is then restored, with one record for each count.
    "log.cleaner.enable": "false",
}
REPLICAS = [[1, 2, 3], [2, 3, 1], [3, 1, 2]]
WORDS = [f"word{number}" for number in range(20)]
# A slow machine must not fall ever further behind.
MOST_WORDS_AHEAD = 300


@contextlib.contextmanager
def word_count(cluster, home):
    require("javac")
    settings = {
        "bootstrap.servers": cluster.address,
        "application.id": "word-count",
        "processing.guarantee": "exactly_once_v2",
        "state.dir": home / "state",
        # Every step of every count is then written, and so can be checked.
        "statestore.cache.max.bytes": 0,
        # A second run takes the first one's place at once.
        "main.consumer.group.instance.id": "only",
    }
    command = ["java", *SHORT_LIVED, f"-Djava.io.tmpdir={home}", "-cp", java_classpath()]
    arguments = [f"{key}={value}" for key, value in settings.items()]
    application = Process([*command, "WordCount", *arguments], home / "stdout")
    try:
        yield application
    finally:
        application.kill()


class Text:
    """Writes lines, and holds the counts that come back against them."""

    def __init__(self, cluster, reader):
        settings = {"enable.idempotence": True, "reconnect.backoff.max.ms": 500, "log_level": 2}
        self.producer = Producer({"bootstrap.servers": cluster.address, **settings})
        self.reader = reader
        self.written = Counter()
        self.failures = []

    def write_line(self):
        words = random.choices(WORDS, k=5)
        self.written.update(words)
        self.producer.produce(
            "lines",
            " ".join(words),
            partition=random.randrange(len(REPLICAS)),
            on_delivery=lambda error, _: error and self.failures.append(error),
        )

    def keep_writing(self, application):
        """Returns, with lines in flight, once the first new line has been counted."""
        self.write_line()
        goal = self.written.copy()

        def is_counted():
            application.assert_running()
            counted = Counter(message.key().decode() for message in self.reader.read())
            if self.written.total() - counted.total() < MOST_WORDS_AHEAD:
                self.write_line()
            return counted >= goal

        wait_for("the counts to go on", is_counted)

    def assert_exact(self, application):
        assert (self.producer.flush(DEADLINE_S), self.failures) == (0, [])
        wait_for(
            "the last counts",
            lambda: application.assert_running() or len(self.reader.read()) >= self.written.total(),
        )
        assert application.terminate() == 143
        steps = defaultdict(list)
        for message in self.reader.read():
            steps[message.key().decode()].append(int(message.value()))
        assert steps == {word: list(range(1, count + 1)) for word, count in self.written.items()}


def wait_for_whole_isrs(cluster):
    admin = cluster.admin()

    def is_so():
        topics = admin.list_topics(timeout=DEADLINE_S).topics.values()
        return all(len(state.isrs) == 3 for topic in topics for state in topic.partitions.values())

    wait_for("every replica to be in sync", is_so)


def test_word_count_is_exact_through_broker_failures_and_the_loss_of_its_state(cluster, tmp_path):
    cluster.create_topic("lines", REPLICAS)
    cluster.create_topic("counts", REPLICAS)
    with CommittedReader(cluster, "counts", len(REPLICAS)) as reader:
        text = Text(cluster, reader)
        with word_count(cluster, tmp_path) as application:
            # In turn, so that both coordinators fail wherever they are.
            for node in cluster.nodes.values():
                text.keep_writing(application)
                node.kill()
                text.keep_writing(application)
                node.start()
                wait_for_whole_isrs(cluster)
            text.assert_exact(application)

        shutil.rmtree(tmp_path / "state")
        counted = text.written.total()
        with word_count(cluster, tmp_path) as application:
            text.keep_writing(application)
            text.assert_exact(application)
            assert sum(int(line.split()[1]) for line in application.lines()) >= counted
