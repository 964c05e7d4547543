"""The librdkafka clients. ../clients.py describes their arguments, input and output.

numbers|transactions NAME BOOTSTRAP TOPIC PARTITIONS INTERVAL_MS [KEY=VALUE]...
"""

import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from chaos.drivers.copier import insist, poll
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer
from launcher.system import now_ms

Settings = dict[str, Any]
STOPPING = threading.Event()


def say(*words: object) -> None:
    """In one write, since several threads print."""
    os.write(sys.stdout.fileno(), f"{' '.join(map(str, words))}\n".encode())


def spawn(work: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        try:
            work()
        except Exception:
            traceback.print_exc()
            os._exit(1)

    thread = threading.Thread(target=run)
    thread.start()
    return thread


def read(settings: Settings, topic: str) -> None:
    consumer = Consumer(settings)
    consumer.subscribe([topic])
    while True:
        for message, value in poll(consumer, 1000):
            say("read", message.partition(), message.offset(), value.strip())


def write_numbers(
    settings: Settings, name: str, topic: str, partitions: int, interval_s: float
) -> None:
    def report(number: int, sent_ms: int, error: KafkaError | None, message: Message) -> None:
        if error:
            say("failed", message.partition(), number, error)
        else:
            offset = message.offset()
            offset = -1 if offset is None else offset
            say("acked", message.partition(), number, offset, sent_ms, now_ms())

    # If a batch is refused and the one behind it is then out of order, librdkafka takes a new epoch
    # and writes the unacknowledged batches of all partitions again. Java keeps five in flight.
    producer, number = Producer(settings | {"enable.idempotence": True, "max.in.flight": 1}), 0
    while not STOPPING.wait(interval_s):
        on_delivery = functools.partial(report, number, now_ms())
        for partition in range(partitions):
            value = f"{name} {partition} {number}"
            producer.produce(topic, value, partition=partition, on_delivery=on_delivery)
        producer.poll(0)
        number += 1
    producer.flush()
    say("sent", number)


class Transactions:
    def __init__(self, settings: Settings, id: str, topic: str, partitions: int) -> None:
        self.id, self.topic, self.partitions, self.number = id, topic, partitions, 0
        self.producer = Producer(settings | {"transactional.id": id, "on_delivery": self.check})
        insist(self.producer.init_transactions)
        # Else the first write waits a second for the topic's metadata.
        self.producer.list_topics(topic)

    @staticmethod
    def check(error: KafkaError | None, _message: Message) -> None:
        if error:
            raise KafkaException(error)

    def write(self, part: int) -> None:
        for partition in range(self.partitions):
            value = f"{self.id} {self.number} {part}"
            self.producer.produce(self.topic, value, partition=partition)
        self.producer.flush()

    def step(self, step: str) -> None:
        producer = self.producer
        if step == "begin":
            self.number += 1
            producer.begin_transaction()
            self.write(0)
        else:
            self.write(1)
            insist(producer.commit_transaction if step == "commit" else producer.abort_transaction)
        say(step, self.id, self.number)

    def loop(self, interval_s: float) -> None:
        while not STOPPING.is_set():
            self.step("begin")
            time.sleep(interval_s)
            self.step("abort" if self.number % 3 == 2 else "commit")

    def obey(self) -> None:
        for line in sys.stdin:
            self.step(line.strip())


def main() -> None:
    mode, name, bootstrap, topic, partitions, interval_ms, *pairs = sys.argv[1:]
    settings = dict(pair.split("=", 1) for pair in pairs) | {"bootstrap.servers": bootstrap}
    target, interval_s = (topic, int(partitions)), int(interval_ms) / 1000
    spawn(lambda: read(settings, topic))
    if mode == "numbers":
        spawn(lambda: write_numbers(settings, name, *target, interval_s))
        sys.stdin.read()
        STOPPING.set()
    else:
        busy = spawn(lambda: Transactions(settings, f"{name}-busy", *target).loop(interval_s))
        Transactions(settings, f"{name}-held", *target).obey()
        STOPPING.set()
        busy.join()
        say("done")


if __name__ == "__main__":
    spawn(main).join()
