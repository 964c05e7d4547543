"""A new user's first steps: kcat on a text file, and a configuration brought from Kafka."""

import random

import pytest
from harness.brokers import Hayase
from harness.clients import CONFLUENT, Record
from harness.system import HAYASE, free_port, now_ms, require, run


def test_kcat_reads_back_a_text_file_also_after_kill_9(broker, tmp_path):
    require("kcat")
    words = random.Random(1)
    text = "".join(f"{n} {'rapids ' * words.randrange(30)}早瀬\n" for n in range(200_000))
    (tmp_path / "lines.txt").write_text(text)
    kcat = ["kcat", "-b", broker.address, "-t", "words"]

    def reads_the_text():
        # pytest would take minutes to describe how two such strings differ.
        return run(*kcat, "-C", "-e") == text

    run(*kcat, "-P", "-l", tmp_path / "lines.txt")
    assert reads_the_text()
    broker.kill()
    broker.start()
    assert reads_the_text()


def test_kcat_lists_topics_and_seeks_by_time(broker):
    require("kcat")
    broker.create_topic("times", 1)
    start = now_ms() - 60_000
    records = [Record(start + 10 * n, "key", f"value {n}") for n in range(10)]
    CONFLUENT.write(broker, "times", records, partition=0)
    kcat = ["kcat", "-b", broker.address]

    assert 'topic "times" with 1 partitions' in run(*kcat, "-L")
    assert run(*kcat, "-Q", "-t", f"times:0:{start + 35}") == "times [0] offset 4\n"
    assert run(*kcat, "-C", "-t", "times", "-e", "-o", f"s@{start + 80}") == "value 8\nvalue 9\n"


class StockHayase(Hayase):
    """Is given the keys of Kafka 4's own server.properties, with ports and a folder of its own."""

    def command(self):
        ports = {"PLAINTEXT": self.port, "CONTROLLER": free_port()}
        protocols = ["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"]
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.bootstrap.servers": f"localhost:{ports['CONTROLLER']}",
            "listeners": ",".join(f"{name}://127.0.0.1:{p}" for name, p in ports.items()),
            "advertised.listeners": ",".join(f"{n}://localhost:{p}" for n, p in ports.items()),
            "inter.broker.listener.name": "PLAINTEXT",
            "controller.listener.names": "CONTROLLER",
            "listener.security.protocol.map": ",".join(
                ["CONTROLLER:PLAINTEXT"] + [f"{name}:{name}" for name in protocols]
            ),
            "num.network.threads": 3,
            "num.io.threads": 8,
            "socket.send.buffer.bytes": 102400,
            "socket.receive.buffer.bytes": 102400,
            "socket.request.max.bytes": 104857600,
            "log.dirs": self.data,
            "num.partitions": 1,
            "num.recovery.threads.per.data.dir": 2,
            "offsets.topic.replication.factor": 1,
            "share.coordinator.state.topic.replication.factor": 1,
            "share.coordinator.state.topic.min.isr": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "log.retention.hours": 168,
            "log.segment.bytes": 1073741824,
            "log.retention.check.interval.ms": 300000,
        }
        file = self.home / "server.properties"
        file.write_text("".join(f"# A comment.\n{k}={v}\n\n" for k, v in settings.items()))
        return [HAYASE, "serve", file]


@pytest.mark.hayase_only
def test_the_keys_of_kafkas_stock_configuration_start_a_broker(tmp_path, capfd):
    record = Record(now_ms(), "key", "value")
    with StockHayase(tmp_path, {}) as broker:
        CONFLUENT.write(broker, "stock", [record], partition=0)
        assert CONFLUENT.read(broker, "stock", 1, 1) == [[(0, record)]]
        [node] = broker.admin().list_topics().brokers.values()
        assert (node.id, node.host, node.port) == (1, "localhost", broker.port)
        assert (broker.data / "stock-0").is_dir()
    [warning] = [line for line in capfd.readouterr().err.splitlines() if "num.io.threads" in line]
    assert "num.network.threads" in warning
