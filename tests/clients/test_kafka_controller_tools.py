"""Apache Kafka's tools on dedicated controllers, and its consumer on a follower in its rack."""

import contextlib
import json
import re

import pytest
from confluent_kafka import Consumer, TopicPartition
from harness.brokers import Hayase
from harness.clients import CONFLUENT, Record
from harness.system import kafka_tool, now_ms, wait_for

pytestmark = [pytest.mark.hayase_only, pytest.mark.xdist_group("controllers")]


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """Controller 1 founds the cluster, controller 2 observes it, and 3 and 4 are brokers."""
    nodes = {id: Hayase(tmp_path_factory.mktemp("node"), {"node.id": id}) for id in (1, 2, 3, 4)}
    with contextlib.ExitStack() as stack:
        for id, node in nodes.items():
            node.settings |= {
                "controller.quorum.bootstrap.servers": nodes[1].address,
                "controller.listener.names": "CONTROLLER",
                "process.roles": "controller" if id < 3 else "broker",
                "listeners": f"{'CONTROLLER' if id < 3 else 'PLAINTEXT'}://{node.address}",
                "replica.selector.class": (
                    "org.apache.kafka.common.replica.RackAwareReplicaSelector"
                ),
                "broker.rack": f"rack-{id}",
                "broker.session.timeout.ms": 6000,
            }
            stack.enter_context(node)
        yield nodes


def tool(nodes, name, line):
    return kafka_tool(name, "--bootstrap-controller", nodes[1].address, *line.split())


def test_a_controller_is_added_and_removed(nodes, tmp_path):
    def voters():
        status = tool(nodes, "MetadataQuorumCommand", "describe --status")
        listed = json.loads(re.search(r"CurrentVoters:\s+(.*)", status)[1])
        return {voter["id"]: voter["directoryId"] for voter in listed}

    # A controller that is its own only bootstrap server accepts no second voter.
    nodes[1].stop()
    nodes[1].settings["controller.quorum.bootstrap.servers"] += f",{nodes[2].address}"
    nodes[1].start()
    file, settings = tmp_path / "controller.properties", nodes[2].settings
    lines = [f"{key}={value}\n" for key, value in settings.items()]
    file.write_text("".join([*lines, f"log.dirs={nodes[2].data}\n"]))
    tool(nodes, "MetadataQuorumCommand", f"--command-config {file} add-controller")
    added = voters()
    assert sorted(added) == [1, 2]
    removal = f"remove-controller --controller-id 2 --controller-directory-id {added[2]}"
    assert "Removed" in tool(nodes, "MetadataQuorumCommand", removal)


def test_features_and_a_controllers_log_level(nodes):
    tool(nodes, "FeatureCommand", "downgrade --feature transaction.version=1")
    described = tool(nodes, "FeatureCommand", "describe")
    levels = dict(re.findall(r"Feature: (\S+).*FinalizedVersionLevel: (\S+)", described))
    assert (levels["metadata.version"], levels["transaction.version"]) == ("4.4-IV2", "1")
    tool(nodes, "ConfigCommand", "--broker-logger 1 --alter --add-config root=WARN")
    assert "root=WARN" in tool(nodes, "ConfigCommand", "--broker-logger 1 --describe")


def test_consumers_read_from_the_follower_in_their_rack(nodes):
    topic = f"--bootstrap-server {nodes[3].address} --topic t"
    kafka_tool("TopicCommand", *f"{topic} --create --replica-assignment 3:4".split())
    CONFLUENT.write(nodes[3], "t", [Record(now_ms(), "key", "near")], partition=0)

    received = {}

    def note(report):
        for broker in json.loads(report)["brokers"].values():
            received[broker["nodeid"]] = broker["req"].get("Fetch", 0)

    settings = {"bootstrap.servers": nodes[3].address, "group.id": "g", "client.rack": "rack-4"}
    consumer = Consumer(settings | {"statistics.interval.ms": 100, "stats_cb": note})
    with contextlib.closing(consumer):
        consumer.assign([TopicPartition("t", 0, 0)])
        assert wait_for("the record", lambda: consumer.poll(0.1)).value() == b"near"
        wait_for("a fetch from the follower", lambda: consumer.poll(0.1) or received.get(4))

    options = "--partition 0 --offset 0 --max-messages 1 --command-property client.rack=rack-4"
    assert kafka_tool("consumer.ConsoleConsumer", *f"{topic} {options}".split()) == "near\n"
