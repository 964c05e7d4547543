"""Real clients' transactional producers, and Kafka's tools for transactions."""

import json

import pytest
from confluent_kafka import KafkaError, KafkaException, Producer
from harness.clients import CONFLUENT, FRANZ_GO, JAVA, SARAMA, each_client
from harness.system import DEADLINE_S, kafka_tool, run, table

SETTINGS = {"transaction.state.log.num.partitions": 2, "offsets.topic.num.partitions": 2}
# Java and franz-go speak the second protocol, and the others the first.
RAISES_EPOCH = {JAVA: True, FRANZ_GO: True, CONFLUENT: False, SARAMA: False}


def committed(broker, topic, count):
    seen = CONFLUENT.read(broker, topic, 2, count)
    return [[record.value for _, record in records] for records in seen]


def begun(broker, name, topic):
    """A producer whose open transaction has a record in the topic's first partition."""
    producer = Producer({"bootstrap.servers": broker.address, "transactional.id": name})
    producer.init_transactions(DEADLINE_S)
    producer.begin_transaction()
    producer.produce(topic, b"unfinished", partition=0)
    assert producer.flush(DEADLINE_S) == 0
    return producer


@each_client(RAISES_EPOCH.__contains__)
def test_a_producer_fences_its_predecessor_then_commits_and_aborts(shared_broker, client):
    name = client.name
    shared_broker.create_topic(name, 2)
    zombie = begun(shared_broker, name, name)
    script = [("abort" if n % 3 == 1 else "commit", str(n)) for n in range(12)]
    lines = "".join(f"{outcome}\t{value}\n" for outcome, value in script)
    run(*client.command("transact", shared_broker, name, id=name, partitions=2), stdin=lines)

    with pytest.raises(KafkaException) as refusal:
        zombie.commit_transaction(DEADLINE_S)
    assert refusal.value.args[0].code() == KafkaError._FENCED
    expected = [value for outcome, value in script if outcome == "commit"]
    assert committed(shared_broker, name, 2 * len(expected)) == [expected, expected]
    described = table(transactions(shared_broker, f"describe --transactional-id {name}", 6))
    assert (int(described[0]["ProducerEpoch"]) > len(script)) == RAISES_EPOCH[client]


def transactions(broker, arguments, columns=None):
    """What TransactionsCommand prints, cut to its first columns."""
    output = kafka_tool(
        "TransactionsCommand", "--bootstrap-server", broker.address, *arguments.split()
    )
    return "\n".join(" ".join(line.split()[:columns]) for line in output.splitlines())


def test_transactions_command_and_the_state_log_formatter(broker):
    broker.create_topic("t", 2)
    producer = begun(broker, "open", "t")
    [listed] = table(transactions(broker, "list"))
    assert (listed["TransactionalId"], listed["TransactionState"]) == ("open", "Ongoing")
    [writer] = table(transactions(broker, "describe-producers --topic t --partition 0"))
    assert writer["ProducerId"] == listed["ProducerId"]
    assert writer["CurrentTransactionStartOffset"] == "0"
    hanging = "find-hanging --topic t --max-transaction-timeout 0"
    assert table(transactions(broker, hanging)) == []

    transactions(broker, "forceTerminateTransaction --transactionalId open")
    with pytest.raises(KafkaException):
        producer.commit_transaction(DEADLINE_S)
    formatter = "org.apache.kafka.tools.consumer.TransactionLogMessageFormatter"
    arguments = f"--topic __transaction_state --from-beginning --formatter {formatter}"
    output = kafka_tool(
        "consumer.ConsoleConsumer",
        *f"--bootstrap-server {broker.address} {arguments} --max-messages 2".split(),
    )
    first, second = json.loads("[" + output.replace("}{", "},{") + "]")
    assert first["key"]["data"] == {"transactionalId": "open"}
    assert str(first["value"]["data"]["producerId"]) == listed["ProducerId"]
    assert second["value"]["data"]["transactionPartitions"] == [{"topic": "t", "partitionIds": [0]}]
