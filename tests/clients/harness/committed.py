"""Reading and writing with transactions, through librdkafka."""

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from .system import DEADLINE_S


class CommittedReader:
    """Follows a topic under `read_committed`: from its start, or from where `group` has got to."""

    def __init__(self, broker, topic, partitions, group=None):
        settings = {
            "bootstrap.servers": broker.address,
            "group.id": group or "required-but-never-joined",
            "enable.auto.commit": False,
            "auto.offset.reset": "error",
            "isolation.level": "read_committed",
            "fetch.wait.max.ms": 100,
            "reconnect.backoff.max.ms": 500,
            "log_level": 2,
        }
        self.consumer = Consumer(settings)
        start = () if group else (OFFSET_BEGINNING,)
        self.consumer.assign([TopicPartition(topic, index, *start) for index in range(partitions)])
        self.messages = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.consumer.close()

    def read(self):
        """Returns all the messages so far."""
        for message in self.consumer.consume(10_000, 0.01):
            assert not message.error(), message.error()
            self.messages.append(message)
        return self.messages


def transactional_producer(broker, name):
    producer = Producer({"bootstrap.servers": broker.address, "transactional.id": name})
    producer.init_transactions(DEADLINE_S)
    return producer


def transact(producer, topic, records, commit):
    """A record is the arguments of `produce`. All reach the log, also before an abort."""
    producer.begin_transaction()
    for record in records:
        producer.produce(topic, **record)
    assert producer.flush(DEADLINE_S) == 0
    (producer.commit_transaction if commit else producer.abort_transaction)(DEADLINE_S)
