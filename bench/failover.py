"""Measures fail-over on three brokers on loopback, with default settings.

Java's producer, also with default settings, sends to six partitions of three replicas every
20 ms. A pause lasts from a kill -9 until each partition that the broker led has acknowledged
a record sent after it. Hayase is also saturated, and watched for elections and ISR changes.
"""

import argparse
import contextlib
import json
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from chaos import wire
from chaos.cluster import Cluster
from chaos.load import PARTITIONS, TOPIC, Driver, java_driver
from launcher.node import KafkaNode, Node, hayase_command, kafka_command
from launcher.system import HOST, Failure, free_port, now_ms, spawn
from suite.kafka import new_cluster_id
from suite.session import build_release

Results = dict[str, str]


class AnsweringKafkaNode(KafkaNode):
    def is_ready(self) -> bool:
        # Until it is ready it refuses connections, or leaves them unanswered.
        wire.metadata(self.address)
        return True


def make_cluster(broker: str, hayase: Path, home: Path) -> Cluster:
    controller_ports = {id: free_port() for id in (1, 2, 3)}
    voters = ",".join(f"{id}@{HOST}:{port}" for id, port in controller_ports.items())
    kafka_id = new_cluster_id()
    nodes = []
    for id, controller_port in controller_ports.items():
        data, port = home / f"data-{id}", free_port()
        kind = AnsweringKafkaNode if broker == "kafka" else Node
        node = kind(id, (HOST, port), home / f"node-{id}.log")
        settings = {"node.id": id, "controller.quorum.voters": voters}
        if broker == "kafka":
            node.command = kafka_command(kafka_id, data, port, controller_port, settings)
        else:
            node.command = hayase_command(hayase, node.address, data, settings, cores=2)
        nodes.append(node)
    return Cluster(hayase, nodes)


def wait_for_writes(cluster: Cluster, driver: Driver) -> None:
    since_ms = now_ms()
    cluster.wait_for("writes", lambda: driver.has_written_since(since_ms))


def pause_after_kill(cluster: Cluster, driver: Driver, of_controller: bool) -> float:
    cluster.elect_preferred_leaders()
    wait_for_writes(cluster, driver)
    # The kill falls anywhere between two heartbeats.
    time.sleep(random.uniform(0.5, 1.5))
    controller, view = cluster.controller(), cluster.wait_until_whole()
    node = random.choice([node for node in cluster.nodes if (node is controller) == of_controller])
    led = [partition for partition in range(PARTITIONS) if view[TOPIC, partition].leader == node.id]
    killed_ms = now_ms()
    node.kill()
    dead_ms = now_ms()
    wait_for_writes(cluster, driver)
    acks = driver.history.acks
    resumed_ms = max(next(a.acked_ms for a in acks[p] if a.sent_ms > dead_ms) for p in led)
    cluster.start([node])
    return (resumed_ms - killed_ms) / 1000


def roll(cluster: Cluster, driver: Driver) -> Results:
    cluster.elect_preferred_leaders()
    wait_for_writes(cluster, driver)
    began_ms, failed_before = now_ms(), len(driver.history.failures)
    for node in cluster.nodes:
        node.stop()
        cluster.start([node])
        cluster.wait_until_whole()
    wait_for_writes(cluster, driver)
    driver.stop_writing()
    cluster.wait_for("the outcome of every send", driver.is_done)
    acks = [ack for acks in driver.history.acks for ack in acks if ack.sent_ms >= began_ms]
    failed = len(driver.history.failures) - failed_before
    slowest_s = max(ack.acked_ms - ack.sent_ms for ack in acks) / 1000
    return {
        "Sends failed through the kills": str(failed_before),
        "Sends failed in a rolling restart": f"{failed} of {failed + len(acks)}",
        "Slowest send in a rolling restart": f"{slowest_s:.2f} s",
    }


def saturate(cluster: Cluster, seconds: int, home: Path) -> Results:
    cluster.create_topic("bulk", 16, f"max.message.bytes={2 << 20}")
    # Otherwise the return of a leader would count as an election.
    cluster.elect_preferred_leaders()
    first = latest = cluster.wait_until_whole()
    before, isr_changes, report = cluster.quorum(), 0, home / "saturation.json"
    flags = ["--topic=bulk", f"--duration={seconds}s", "--warmup=1s", f"--json={report}"]
    with (home / "bench.log").open("wb") as log:
        load = spawn([cluster.hayase, "bench", "bulk", "-b", cluster.bootstrap, *flags], log, log)
    while load.poll() is None:
        with contextlib.suppress(OSError):
            view = wire.metadata(cluster.nodes[0].address)
            isr_changes += sum(view[key].isr != latest[key].isr for key in first)
            latest = view
        time.sleep(0.05)
    if load.returncode:
        raise Failure(f"hayase bench exited with {load.returncode}")
    latest, after = cluster.wait_until_whole(), cluster.quorum()
    elections = sum(latest[key].leader_epoch - first[key].leader_epoch for key in first)
    return {
        "Saturated: acknowledged": f"{json.loads(report.read_text())['mib_per_sec']:.0f} MiB/s",
        "Saturated: controller elections": str(after.term - before.term),
        "Saturated: leader elections": str(elections),
        "Saturated: ISR changes, polled every 50 ms": str(isr_changes),
        "Saturated: metadata entries of any kind": str(
            after.high_watermark - before.high_watermark
        ),
    }


def measure(broker: str, arguments: argparse.Namespace, home: Path) -> Results:
    home.mkdir()
    cluster, results = make_cluster(broker, arguments.binary, home), {}
    with contextlib.ExitStack() as stack:
        for node in cluster.nodes:
            stack.callback(shutil.rmtree, home / f"data-{node.id}", ignore_errors=True)
        stack.callback(cluster.kill)
        cluster.start(cluster.nodes)
        cluster.create_topic(TOPIC, PARTITIONS)
        driver = Driver("java", java_driver(), cluster.bootstrap, home)
        stack.callback(driver.kill)
        rounds = arguments.kafka_rounds if broker == "kafka" else arguments.rounds
        for whom, of_controller in [("a leader", False), ("a leader and controller", True)]:
            pauses = [pause_after_kill(cluster, driver, of_controller) for _ in range(rounds)]
            print(f"{broker}: kill -9 of {whom}: {pauses} s", file=sys.stderr)
            spread = f" ({min(pauses):.2f} to {max(pauses):.2f})" if rounds > 1 else ""
            results[f"Pause after kill -9 of {whom}"] = f"{statistics.median(pauses):.2f} s{spread}"
        results |= roll(cluster, driver)
        if broker == "hayase" and arguments.saturate:
            results |= saturate(cluster, arguments.saturate, home)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        "bench/failover", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", choices=["hayase", "kafka"], help="measure one of the two")
    add("--binary", type=Path, metavar="FILE", help="this hayase, in place of a release build")
    add("--rounds", type=int, default=5, metavar="N", help="kills of each kind (default: 5)")
    add("--kafka-rounds", type=int, default=1, metavar="N", help="the same for Kafka (default: 1)")
    add("--saturate", type=int, default=15, metavar="SECONDS", help="0 to skip (default: 15)")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.kafka_rounds) < 1:
        parser.error("there must be at least one round")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    home = Path(tempfile.mkdtemp(prefix="hayase-failover-"))
    try:
        arguments.binary = arguments.binary or build_release()
        brokers = [arguments.only] if arguments.only else ["hayase", "kafka"]
        columns = [measure(broker, arguments, home / broker) for broker in brokers]
    except (Failure, KeyboardInterrupt) as failure:
        sys.exit(f"bench/failover: {str(failure) or 'interrupted'}\nThe logs are in {home}")
    shutil.rmtree(home)
    print(f"| | {' | '.join(map(str.title, brokers))} |\n|---|{'---|' * len(brokers)}")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(column.get(row, 'not run') for column in columns)} |")


if __name__ == "__main__":
    main()
