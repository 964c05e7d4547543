"""The share worker on librdkafka. ../workers.py describes its arguments and what it does."""

import os
import sys
import threading
import time

from confluent_kafka import AcknowledgeType, KafkaException, ShareConsumer


def outcome(offset: int, delivery_count: int) -> AcknowledgeType:
    kind = offset % 100
    if kind in (1, 2):
        return AcknowledgeType.REJECT
    is_released = kind == 0 or (kind <= 7 and delivery_count == 1)
    return AcknowledgeType.RELEASE if is_released else AcknowledgeType.ACCEPT


def take(consumer: ShareConsumer) -> None:
    """The acknowledgements ride on the next fetch."""
    lines = []
    for message in consumer.poll(1):
        if error := message.error():
            raise ValueError(error)
        value = (message.value() or b"").decode().strip()
        lines.append(f"{message.partition()} {message.offset()} {value}\n")
        consumer.acknowledge(message, outcome(message.offset() or 0, message.delivery_count() or 0))
    # One write, so that the lines of two threads do not mix.
    os.write(1, "".join(lines).encode())


def work(config: dict[str, str], topic: str, work_ms: int) -> None:
    consumer = ShareConsumer(config)
    consumer.subscribe([topic])
    while True:
        try:
            take(consumer)
        except KafkaException as error:
            # Errors that pass are the library's to handle, and others show as a lack of progress.
            print(error, file=sys.stderr, flush=True)
        time.sleep(work_ms / 1000)


def halt(failure: threading.ExceptHookArgs) -> None:
    threading.__excepthook__(failure)
    os._exit(1)


if __name__ == "__main__":
    threading.excepthook = halt
    name, bootstrap, topic, consumers, work_ms, *settings = sys.argv[1:]
    config = dict(setting.split("=") for setting in settings)
    config["fetch.wait.max.ms"] = config.pop("fetch.max.wait.ms")
    for number in range(int(consumers)):
        own = config | {"bootstrap.servers": bootstrap, "client.id": f"{name}.{number}"}
        threading.Thread(target=work, args=(own, topic, int(work_ms))).start()
