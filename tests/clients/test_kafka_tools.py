"""Apache Kafka's command-line tools, and its own compatibility checks."""

import json
import re

import pytest
from harness.clients import CONFLUENT, Record
from harness.committed import CommittedReader, transactional_producer
from harness.segments import stored_batches
from harness.system import DEADLINE_S, kafka_tool, now_ms, table, wait_for

OFFSETS = "__consumer_offsets"
SETTINGS = {
    "group.initial.rebalance.delay.ms": 0,
    "offsets.topic.num.partitions": 4,
    "transaction.state.log.num.partitions": 1,
    "log.cleaner.backoff.ms": 100,
}


@pytest.fixture
def tool(broker):
    """Runs a tool against the broker, with its arguments split at spaces."""

    def tool(name, arguments, **options):
        return kafka_tool(name, "--bootstrap-server", broker.address, *arguments.split(), **options)

    return tool


def test_topic_command(tool):
    created = tool("TopicCommand", "--create --topic t --partitions 2 --config retention.ms=7000")
    assert "Created topic t." in created
    tool("TopicCommand", "--alter --topic t --partitions 3")

    described = tool("TopicCommand", "--describe --topic t")
    assert re.search(r"TopicId: \S{22}\s+PartitionCount: 3\s+ReplicationFactor: 1", described)
    assert "retention.ms=7000" in described
    leaders = re.findall(r"Partition: (\d)\s+Leader: (\d+)\s+Replicas: \2\s+Isr: \2", described)
    assert [partition for partition, _ in leaders] == ["0", "1", "2"]
    assert tool("TopicCommand", "--describe --at-min-isr-partitions").count("Partition:") == 3

    assert tool("TopicCommand", "--list").split() == ["t"]
    tool("TopicCommand", "--delete --topic t")
    assert tool("TopicCommand", "--list").split() == []


def test_transactions_command_shows_and_aborts_an_open_transaction(broker, tool):
    broker.create_topic("t", 1)
    producer = transactional_producer(broker, "stuck")
    producer.begin_transaction()
    producer.produce("t", "held")
    assert producer.flush(DEADLINE_S) == 0
    CONFLUENT.write(broker, "t", [Record(now_ms(), "key", "behind")], partition=0)
    rows = table(tool("TransactionsCommand", "describe-producers --topic t --partition 0"))
    assert sorted(row["CurrentTransactionStartOffset"] for row in rows) == ["0", "None"]
    tool("TransactionsCommand", "abort --topic t --partition 0 --start-offset 0")
    with CommittedReader(broker, "t", 1) as reader:
        assert [message.value() for message in wait_for("the rest", reader.read)] == [b"behind"]


def test_config_command(broker, tool):
    broker.create_topic("t", 1, {"segment.ms": "50000"})
    change = "--add-config retention.ms=7000,cleanup.policy=[compact,delete]"
    tool("ConfigCommand", f"--topic t --alter {change} --delete-config segment.ms")
    described = tool("ConfigCommand", "--topic t --describe")
    assert dict(re.findall(r"^  (\S+?)=(\S*)", described, re.M)) == {
        "cleanup.policy": "compact,delete",
        "retention.ms": "7000",
    }

    tool("ConfigCommand", "--broker-defaults --alter --add-config message.max.bytes=5000")
    assert "message.max.bytes=5000 " in tool("ConfigCommand", "--broker-defaults --describe")
    everything = tool("ConfigCommand", "--topic t --describe --all")
    assert re.search(r"max.message.bytes=5000 .*DYNAMIC_DEFAULT_BROKER_CONFIG", everything)
    brokers = tool("ConfigCommand", "--entity-type brokers --describe --all")
    assert "log.cleaner.backoff.ms=100 " in brokers


def test_console_clients_and_consumer_group_command(broker, tool):
    def groups(arguments):
        return tool("consumer.group.ConsumerGroupCommand", arguments)

    def consume(arguments):
        return tool("consumer.ConsoleConsumer", f"--from-beginning {arguments}").splitlines()

    lines = [f"key{n}\tvalue {n}" for n in range(5)]
    stdin = "".join(line + "\n" for line in lines)
    tool("ConsoleProducer", "--topic t --reader-property parse.key=true", stdin=stdin)
    in_group = "--topic t --group g --formatter-property print.key=true"
    assert consume(f"{in_group} --max-messages 3") == lines[:3]

    assert groups("--list").split() == ["g"]
    [row] = table(groups("--describe --group g").rpartition("no active members.")[2])
    assert (row["CURRENT-OFFSET"], row["LOG-END-OFFSET"], row["LAG"]) == ("3", "5", "2")

    def decode_offsets_topic(formatter):
        # Only g's partition, and by assignment: a reader in a group would add records of its own.
        partition = ord("g") % 4
        stored = sum(b.count for b in stored_batches(broker, OFFSETS, partition))
        formatter = f"--formatter org.apache.kafka.tools.consumer.{formatter}"
        [output] = consume(
            f"--topic {OFFSETS} --partition {partition} {formatter} --max-messages {stored}"
        )
        return json.loads("[" + output.replace("}{", "},{") + "]")

    commit = decode_offsets_topic("OffsetsMessageFormatter")[-1]
    assert commit["key"]["data"] == {"group": "g", "topic": "t", "partition": 0}
    assert commit["value"]["data"]["offset"] == 3
    states = [
        state["value"]["data"] for state in decode_offsets_topic("GroupMetadataMessageFormatter")
    ]
    assert [(s["protocolType"], len(s["members"])) for s in states[-2:]] == [
        ("consumer", 1),
        ("consumer", 0),
    ]

    groups("--reset-offsets --group g --topic t --to-offset 1 --execute")
    assert consume(f"{in_group} --max-messages 4") == lines[1:]
    assert "Successful" in groups("--delete-offsets --group g --topic t")
    assert "successful" in groups("--delete --group g")
    assert "g" not in groups("--list").split()


def test_offset_and_log_dir_tools(broker, tool, tmp_path):
    broker.create_topic("t", 2)
    start = now_ms() - 60_000
    records = [Record(start + delta, "key", "value") for delta in (0, 10, 40, 20, 30)]
    CONFLUENT.write(broker, "t", records, partition=1)
    cut = tmp_path / "cut.json"
    cut.write_text(json.dumps({"partitions": [{"topic": "t", "partition": 1, "offset": 1}]}))
    assert "low_watermark: 1" in tool("DeleteRecordsCommand", f"--offset-json-file {cut}")

    for time, expected in {
        "latest": ["t:0:0", "t:1:5"],
        "earliest": ["t:0:0", "t:1:1"],
        "max-timestamp": ["t:1:2"],
        start + 5: ["t:1:1"],
    }.items():
        assert tool("GetOffsetShell", f"--topic t --time {time}").split() == expected

    report = json.loads(tool("LogDirsCommand", "--describe --topic-list t").splitlines()[-1])
    [[folder]] = [node["logDirs"] for node in report["brokers"]]
    assert (folder["logDir"], folder["error"]) == (str(broker.data), None)
    assert {p["partition"]: p["size"] for p in folder["partitions"]} == {
        name: (broker.data / name / f"{0:020}.log").stat().st_size for name in ("t-0", "t-1")
    }


def test_client_compatibility_test(broker, tool):
    broker.create_topic("t", 1)
    supported = "offsets-for-times cluster-id create-topics describe-configs idempotent-producer"
    features = " ".join(f"--{name}-supported true" for name in supported.split())
    features += " --describe-acls-supported true"
    features += " --expect-record-too-large-exception false"
    assert "SUCCESS" in tool(
        "ClientCompatibilityTest", f"--topic t --num-cluster-nodes 1 {features}"
    )


def test_log_compaction_tester(broker, tool):
    # Only segments that have rolled are compacted.
    tool("ConfigCommand", "--broker-defaults --alter --add-config log.roll.ms=10")
    load = "--messages 40000 --duplicates 5 --percent-deletes 10 --sleep 3"
    report = tool("LogCompactionTester", load, timeout_s=2 * DEADLINE_S)
    assert "Data verification is completed" in report
    assert float(re.search(r"([\d.]+)% reduction", report)[1]) > 0
