"""The pipeline's librdkafka clients. ../pipeline.py says what they print.

copy BOOTSTRAP ID INPUT PARTITION OUTPUT PARTITIONS SIZE TIMEOUT_MS
    Copies "NAME NUMBER" to the partition NUMBER modulo PARTITIONS, in transactions of up to SIZE
    records, a third of which it aborts.
read BOOTSTRAP TOPIC PARTITIONS ISOLATION
"""

import contextlib
import faulthandler
import json
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)


def connection(bootstrap: str) -> dict[str, Any]:
    return {"bootstrap.servers": bootstrap, "reconnect.backoff.max.ms": 200}


def open_consumer(bootstrap: str, group: str, isolation: str) -> Consumer:
    settings = {"group.id": group, "isolation.level": isolation, "enable.auto.commit": False}
    # A position that is out of range would be the broker's fault.
    settings |= {"auto.offset.reset": "error", "fetch.wait.max.ms": 100}
    return Consumer(connection(bootstrap) | settings)


def poll(consumer: Consumer, most: int) -> list[tuple[Message, str]]:
    """Errors that pass are the library's to handle, and others show as a lack of progress."""
    records = []
    for message in consumer.consume(most, 0.1):
        if error := message.error():
            print(error, file=sys.stderr, flush=True)
        else:
            records.append((message, (message.value() or b"").decode()))
    return records


def insist(step: Callable[[], object]) -> None:
    while True:
        try:
            step()
            return
        except KafkaException as error:
            if not error.args[0].retriable():
                raise


@contextlib.contextmanager
def deadline() -> Iterator[None]:
    """Ends the process. librdkafka can wait for ever for a group's coordinator that has been down,
    whatever the call's time-out: https://github.com/confluentinc/librdkafka/issues/5511
    """
    faulthandler.dump_traceback_later(10, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


class Copier:
    def __init__(self, bootstrap: str, id: str, size: int, timeout_ms: str) -> None:
        self.size = size
        settings = {"transactional.id": id, "client.id": f"producer-{id}"}
        # A transaction has several batches, but never so many that it times out.
        settings |= {"transaction.timeout.ms": timeout_ms, "batch.num.messages": str(size // 6)}
        self.producer = Producer(connection(bootstrap) | settings)
        self.consumer = open_consumer(bootstrap, id, "read_committed")
        insist(self.producer.init_transactions)

    def rewind(self, source: TopicPartition) -> None:
        """To the offset that the broker has, so that a wrong one shows in the output."""
        (start,) = self.consumer.committed([source])
        if start.error:
            raise KafkaException(start.error)
        start.offset = max(start.offset, 0)
        self.consumer.assign([start])

    def transact(self, values: list[str], end: TopicPartition, topic: str, partitions: int) -> bool:
        producer, group = self.producer, self.consumer.consumer_group_metadata()
        producer.begin_transaction()
        try:
            for value in values:
                producer.produce(topic, value, partition=int(value.split()[1]) % partitions)
            with deadline():
                insist(lambda: producer.send_offsets_to_transaction([end], group))
            if random.randrange(3):
                insist(producer.commit_transaction)
                return True
            producer.flush()
        except KafkaException as error:
            if not error.args[0].txn_requires_abort():
                raise
            print(error, file=sys.stderr, flush=True)
        insist(producer.abort_transaction)
        return False

    def copy(self, source: TopicPartition, topic: str, partitions: int) -> None:
        total = 0
        self.rewind(source)
        while True:
            if not (records := poll(self.consumer, self.size)):
                continue
            end = TopicPartition(source.topic, source.partition, (records[-1][0].offset() or 0) + 1)
            if self.transact([value for _, value in records], end, topic, partitions):
                total += len(records)
                print(json.dumps({"totalProcessed": total}), flush=True)
            else:
                self.rewind(source)


def read(bootstrap: str, topic: str, partitions: int, isolation: str) -> None:
    consumer = open_consumer(bootstrap, "unused", isolation)
    consumer.assign([TopicPartition(topic, index, OFFSET_BEGINNING) for index in range(partitions)])
    while True:
        for message, value in poll(consumer, 1000):
            print(message.partition(), value)
        sys.stdout.flush()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["copy", bootstrap, id, input, partition, output, partitions, size, timeout_ms]:
            source = TopicPartition(input, int(partition))
            Copier(bootstrap, id, int(size), timeout_ms).copy(source, output, int(partitions))
        case ["read", bootstrap, topic, partitions, isolation]:
            read(bootstrap, topic, int(partitions), isolation)
        case _:
            sys.exit(__doc__)
