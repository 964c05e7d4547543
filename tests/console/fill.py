"""Fills a broker for scale.js: COUNT topics of two records, each with a group that has read one."""

import sys
from concurrent.futures import Future

from confluent_kafka import ConsumerGroupTopicPartitions, Producer, TopicPartition
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

CHUNK = 500


def main(bootstrap: str, count: int) -> None:
    admin = AdminClient({"bootstrap.servers": bootstrap})
    for first in range(0, count, CHUNK):
        names = [f"topic-{number:05}" for number in range(first, min(first + CHUNK, count))]
        for creation in admin.create_topics([NewTopic(name, 1, 1) for name in names]).values():
            creation.result()
        producer = Producer({"bootstrap.servers": bootstrap})
        for name in names * 2:
            producer.produce(name, b'{"order":1}')
        if producer.flush(120):
            sys.exit("not all records were written")
        commits: list[Future[object]] = []
        for name in names:
            offsets = [TopicPartition(name, 0, 1)]
            group = ConsumerGroupTopicPartitions(name.replace("topic", "group"), offsets)
            commits.extend(admin.alter_consumer_group_offsets([group]).values())
        for commit in commits:
            commit.result()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
