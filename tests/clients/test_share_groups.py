"""Share groups, through the share consumers of Java, librdkafka and franz-go, and Kafka's tools."""

import re
import time

import pytest
from harness.clients import CONFLUENT, FRANZ_GO, JAVA, NULL, each_client
from harness.committed import transact, transactional_producer
from harness.queues import Delivery, Queue, Workers
from harness.system import kafka_tool, table, wait_for

pytestmark = pytest.mark.xdist_group("share-groups")

SETTINGS = {
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "share.coordinator.state.topic.num.partitions": 2,
    "group.share.min.heartbeat.interval.ms": 200,
    "group.share.heartbeat.interval.ms": 200,
    "group.share.assignment.interval.ms": 0,
    "group.share.min.record.lock.duration.ms": 1000,
}
LIMIT = 3
# A record's value lists what a worker does with it at each delivery.
SCRIPTS = ("accept", "release accept", "reject", "release release release", "release reject")


@pytest.fixture
def new_queue(shared_broker, request):
    name = re.sub(r"\W", "-", request.node.name)
    return lambda settings=None: Queue(shared_broker, name, settings or {})


def by_script(delivery):
    return delivery.value.split()[delivery.count - 1]


def scripted(values):
    """The deliveries that these scripts call for."""
    return [
        Delivery(offset, count + 1, value)
        for offset, value in enumerate(values)
        for count in range(len(value.split()))
    ]


def offsets(deliveries):
    return [delivery.offset for delivery in deliveries]


@each_client(lambda client: client in (JAVA, CONFLUENT, FRANZ_GO))
def test_workers_share_a_partition_and_accept_release_and_reject(client, new_queue):
    queue = new_queue(
        {"share.delivery.count.limit": LIMIT, "share.record.lock.duration.ms": 60_000}
    )
    held = dict.fromkeys("abc")

    def all_hold_records():
        queue.write(*SCRIPTS)
        for name in held:
            held[name] = held[name] or workers.poll(name)
        return all(held.values())

    with Workers(client, queue, max_records=len(SCRIPTS)) as workers:
        wait_for("three workers to hold records at once", all_hold_records)
        seen = []
        for name, deliveries in held.items():
            assert workers.acknowledge(name, deliveries, by_script) == []
            seen += deliveries
        left = len(scripted(queue.values)) - len(seen)
        seen += workers.work(held, lambda more: len(more) >= left, by_script)
        # Whatever was wrongly left available would be delivered before this record.
        queue.write("accept")
        seen += workers.work(held, bool, by_script)
    assert sorted(seen) == scripted(queue.values)


@each_client(lambda client: client in (JAVA, CONFLUENT))
def test_a_worker_that_closes_releases_its_records(client, new_queue):
    queue = new_queue({"share.record.lock.duration.ms": 60_000})
    queue.write("x", "y")
    with Workers(client, queue) as workers:
        assert workers.take("a") == [(0, 1, "x"), (1, 1, "y")]
        workers.close("a")
        again = wait_for("the records, before their lock expires", lambda: workers.poll("b"), 30)
        assert again == [(0, 2, "x"), (1, 2, "y")]


@pytest.mark.parametrize(("mode", "size"), [("batch_optimized", 7), ("record_limit", 3)])
def test_acquire_modes_round_up_to_a_batch_or_split_it(mode, size, new_queue):
    queue = new_queue()
    queue.write(*"abcdefg")
    with Workers(JAVA, queue, max_records=3, acquire=mode) as workers:
        taken = workers.take("a")
        queue.write("h")
        assert workers.acknowledge("a", taken) == []
        # Java may have fetched again while it returned those, so "a" can hold some of the rest.
        rest = workers.work("ba", lambda seen: len(seen) >= 8 - size)
    assert offsets(taken) == list(range(size))
    assert sorted(offsets(rest)) == list(range(size, 8))


def test_a_lock_lasts_while_it_is_renewed_and_then_expires(new_queue):
    lock_s = 2
    queue = new_queue({"share.record.lock.duration.ms": lock_s * 1000})
    with Workers(JAVA, queue) as workers:
        # So that the worker which must get nothing is known to be fetching.
        queue.write("first")
        workers.work("b", bool)
        queue.write("slow")
        held = workers.take("a")
        end = time.monotonic() + 1.5 * lock_s
        while time.monotonic() < end:
            assert workers.acknowledge("a", held, lambda _: "renew") == []
            assert workers.poll("b") == []
            assert workers.take("a") == held
        assert workers.take("b") == [(1, held[0].count + 1, "slow")]
        assert workers.acknowledge("a", held) == ["InvalidRecordStateException"]


def test_read_committed_skips_aborted_records_and_waits_for_open_ones(shared_broker, new_queue):
    queue = new_queue({"share.isolation.level": "read_committed"})
    producer = transactional_producer(shared_broker, queue.name)
    producer.list_topics(queue.name)
    for value, commit in ("aborted", False), ("committed", True), ("aborted", False):
        transact(producer, queue.name, [{"value": value}], commit)
    producer.begin_transaction()
    producer.produce(queue.name, "open")
    producer.flush()
    queue.write("behind")
    with Workers(JAVA, queue) as workers:
        assert workers.work("a", bool) == [(2, 1, "committed")]
        assert workers.poll("a") == []
        producer.commit_transaction()
        seen = workers.work("a", lambda seen: 7 in offsets(seen))
        assert seen == [(6, 1, "open"), (7, 1, "behind")]


@pytest.mark.parametrize(
    ("client", "is_copied"), [(JAVA, True), (CONFLUENT, False)], ids=["copied", "bare"]
)
def test_rejected_and_exhausted_records_become_dead_letters(
    client, is_copied, shared_broker, new_queue
):
    topic = f"dlq.{client.name}"
    shared_broker.create_topic(topic, 1, {"errors.deadletterqueue.group.enable": "true"})
    queue = new_queue(
        {
            "share.delivery.count.limit": LIMIT,
            "errors.deadletterqueue.topic.name": topic,
            "errors.deadletterqueue.copy.record.enable": str(is_copied).lower(),
        }
    )
    queue.write(*SCRIPTS)
    with Workers(client, queue) as workers:
        workers.work("a", lambda seen: len(seen) == len(scripted(SCRIPTS)), by_script)

    def letter(offset, count, message):
        fields = {"topic": queue.name, "partition": 0, "offset": offset, "group": queue.name}
        fields |= {"delivery.count": count, "message": message}
        headers = ",".join(f"__dlq.errors.{name}={value}" for name, value in fields.items())
        return (f"key {offset}", SCRIPTS[offset], headers) if is_copied else (NULL, NULL, headers)

    [letters] = CONFLUENT.read(shared_broker, topic, partitions=1, count=3)
    assert {record[1:] for _, record in letters} == {
        letter(2, 1, "Offset rejected by client."),
        letter(3, LIMIT, "Offset delivery count exceeded the threshold."),
        letter(4, 2, "Offset rejected by client."),
    }


def test_console_share_consumer_and_share_group_command(shared_broker, new_queue):
    queue = new_queue()
    queue.write(*"abcde")
    name = queue.name

    def tool(main, arguments):
        words = "--bootstrap-server", shared_broker.address, *arguments.split()
        return kafka_tool(f"consumer.{main}", *words)

    def groups(arguments):
        return tool("group.ShareGroupCommand", arguments)

    def describe(what):
        [row] = table(groups(f"--describe --group {name} --{what}"))
        return row

    consumed = tool("ConsoleShareConsumer", f"--topic {name} --group {name} --max-messages 5")
    assert consumed.split() == list("abcde")
    assert {"GROUP": name, "STATE": "Empty"} in table(groups("--list --state"))

    reset = groups(f"--reset-offsets --group {name} --topic {name} --to-offset 2 --execute")
    assert [row["NEW-OFFSET"] for row in table(reset)] == ["2"]
    progress = describe("offsets")
    assert (progress["TOPIC"], progress["START-OFFSET"], progress["LAG"]) == (name, "2", "3")

    with Workers(CONFLUENT, queue) as workers:
        assert workers.work("a", bool) == [(2, 1, "c"), (3, 1, "d"), (4, 1, "e")]
        member = describe("members --verbose")
        assert (member["CLIENT-ID"], member["ASSIGNMENT"]) == ("rdkafka", f"{name}:0")
        state = groups(f"--describe --group {name} --state")
        assert re.search(rf"{shared_broker.address}\s+\(\d+\)\s+Stable\s+1\s*$", state)
        workers.close("a")

    assert "was successful" in groups(f"--delete --group {name}")
    admin = shared_broker.admin()
    assert name not in [group.group_id for group in admin.list_consumer_groups().result().valid]
