"""The driver for confluent-kafka."""

import collections
import os
import struct
import sys

import common
from confluent_kafka import (
    OFFSET_BEGINNING,
    AcknowledgeType,
    Consumer,
    KafkaError,
    Producer,
    ShareConsumer,
    TopicPartition,
)


def connection(job):
    def on_error(error):
        # librdkafka would try the same password again until each record's time is up.
        if error.code() == KafkaError._AUTHENTICATION:
            # An exception from here does not end a flush.
            print(error, file=sys.stderr, flush=True)
            os._exit(1)

    security = common.librdkafka_security(job)
    return {"bootstrap.servers": job.broker, "error_cb": on_error, **security}


def write(job):
    producer = Producer(
        {
            **connection(job),
            "compression.type": job.codec,
            "enable.idempotence": True,
            "linger.ms": 50,
        }
    )
    outcomes = []
    for record in common.input_records():
        producer.produce(
            job.topic,
            partition=int(job.partition),
            on_delivery=lambda error, _: outcomes.append(error),
            **record,
        )
    producer.flush()
    sys.exit(next((str(error) for error in outcomes if error), 0))


def transact(job):
    producer = Producer({**connection(job), "transactional.id": job.id})
    producer.init_transactions()
    # Or the first record would wait a second for the topic's metadata.
    producer.list_topics(job.topic)
    for outcome, value in map(str.split, sys.stdin):
        producer.begin_transaction()
        for partition in range(int(job.partitions)):
            producer.produce(job.topic, value, partition=partition)
        producer.flush()
        if outcome == "commit":
            producer.commit_transaction()
        else:
            producer.abort_transaction()


def poll(consumer):
    m = consumer.poll(0.1)
    if m is None:
        return None
    if m.error():
        print(m.error(), file=sys.stderr)
        return None
    common.print_record(
        m.partition(), m.offset(), m.timestamp()[1], m.key(), m.value(), m.headers()
    )
    return m


def read(job):
    consumer = Consumer(
        {
            **connection(job),
            "group.id": "required-but-never-joined",
            "enable.auto.commit": False,
            "check.crcs": True,
            "fetch.wait.max.ms": 100,
            "max.partition.fetch.bytes": job.fetch_bytes,
        }
    )
    consumer.assign(
        [TopicPartition(job.topic, p, OFFSET_BEGINNING) for p in range(int(job.partitions))]
    )
    left = int(job.count)
    while left:
        left -= poll(consumer) is not None
    consumer.close()


def member(job):
    cooperative = job.assignor == "cooperative"
    classic = job.protocol == "classic"
    only_classic = {
        "partition.assignment.strategy": "cooperative-sticky" if cooperative else "range",
        "session.timeout.ms": job.session_ms,
        "heartbeat.interval.ms": 300,
    }
    consumer = Consumer(
        {
            **connection(job),
            "group.id": job.group,
            "group.instance.id": job.instance,
            "group.protocol": job.protocol,
            **(only_classic if classic else {}),
            "auto.commit.interval.ms": 200,
            "auto.offset.reset": "earliest",
            "fetch.wait.max.ms": 100,
            "reconnect.backoff.max.ms": 500,
        }
    )
    owned = set()

    def generation():
        # It is only to be had from librdkafka's serialised group metadata.
        return struct.unpack_from("=7si", consumer.consumer_group_metadata())[1]

    def assigned(_, added):
        owned.update(p.partition for p in added)
        if classic:
            common.print_owned(generation(), owned)

    def revoked(_, gone):
        owned.difference_update(p.partition for p in gone)

    consumer.subscribe([job.pattern or job.topic], on_assign=assigned, on_revoke=revoked)
    printed = None
    for _ in common.until_terminated():
        poll(consumer)
        # A member epoch rises without a callback.
        if not classic and (state := (generation(), sorted(owned))) != printed:
            common.print_owned(*(printed := state))
    consumer.close()


def share_consumer(job):
    settings = {"group.id": job.group, "share.acknowledgement.mode": "explicit"}
    settings |= {"max.poll.records": job.max_records, "fetch.wait.max.ms": 50}
    consumer = ShareConsumer(connection(job) | settings)
    consumer.subscribe([job.topic])
    return consumer


def share(job):
    workers = collections.defaultdict(lambda: share_consumer(job))
    for order, name, *outcomes in map(str.split, sys.stdin):
        worker, answer = workers[name], []
        if order == "poll":
            for m in worker.poll(0.1):
                answer.append(
                    m.error() or f"{m.offset()} {m.delivery_count()} {m.value().decode()}"
                )
        elif order == "ack":
            for offset, kind in (outcome.split("=") for outcome in outcomes):
                worker.acknowledge_offset(job.topic, 0, int(offset), AcknowledgeType[kind.upper()])
            answer = filter(None, worker.commit_sync().values())
        else:
            workers.pop(name).close()
        common.print_line(*answer)


common.main(write, read, member, transact, share)
