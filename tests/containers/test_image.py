"""The image, alone and under Compose."""

import json
import subprocess

import pytest
from launcher.system import run, wait_for
from podman import IMAGE, PACKAGING, is_healthy, log_of, podman, read, wait_until_healthy, write

BROKER = "127.0.0.1:9092"
ON_EPOLL = "epoll"


def start(*options, command=()):
    container = podman("run", "--detach", f"--publish={BROKER}:9092", *options, IMAGE, *command)
    wait_until_healthy(container)
    return container


def stop(container):
    podman("stop", container)
    assert podman("inspect", "--format={{.State.ExitCode}}", container) == "0", log_of(container)


@pytest.fixture
def compose(tmp_path):
    socket = tmp_path / "socket"
    service = subprocess.Popen(["podman", "system", "service", "--time=600", f"unix://{socket}"])
    wait_for("Podman's socket", socket.exists)
    yield lambda *words: run("timeout", 120, "docker-compose", f"--host=unix://{socket}", *words)
    service.terminate()
    service.wait()


def test_it_serves_with_no_flags_and_keeps_its_data_in_a_volume():
    container = start("--volume=data:/var/lib/kafka/data")
    assert log_of(container).count(ON_EPOLL) == 1
    assert podman("top", container, "user,seccomp").split()[2:] == ["1000", "filter"]
    write(BROKER, "kept")
    stop(container)
    container = start("--volume=data:/var/lib/kafka/data", command=["serve"])
    assert read(BROKER) == ["kept"]
    assert podman("exec", container, "hayase", "consume", "words", "-e") == "kept"


def test_bench_runs_with_no_flags():
    assert ": 0 lost" in podman("run", "--rm", IMAGE, "bench")


def test_bench_keeps_to_the_cpu_quota():
    report = podman("run", "--rm", "--cpus=1", IMAGE, "bench", "--duration=1s", "--warmup=0s")
    assert report.count("on cores [0]") == 2, report


def test_the_seccomp_profile_allows_the_ring():
    profile = f"--security-opt=seccomp={PACKAGING}/seccomp.json"
    container = start(profile, "--env=HAYASE_IO_MODE=uring")
    assert podman("top", container, "seccomp").split()[1:] == ["filter"]
    for workload in ["bulk", "backlog", "replicated"]:
        times = ["--duration=1s", "--warmup=0s", "--allow-missed-rate"]
        assert ": 0 lost" in podman("exec", container, "hayase", "bench", workload, *times)
    stop(container)


def test_it_runs_as_any_user_on_a_read_only_root_without_capabilities():
    start("--user=123456:0", "--read-only", "--read-only-tmpfs=false", "--cap-drop=ALL")
    write(BROKER, "one")
    assert read(BROKER) == ["one"]


@pytest.mark.parametrize("load", ["bulk --producers=100 --partitions=64", "keyed", "fan-out"])
def test_it_stays_within_256_mib(load):
    container = start("--memory=256m", "--memory-swap=256m")
    generator = ["run", "--rm", f"--network=container:{container}", IMAGE, "bench"]
    assert ": 0 lost" in podman(*generator, *load.split(), "-b", BROKER, "--duration=4s")
    stop(container)


@pytest.mark.parametrize("address", [":9000", "[::]:9000", "0.0.0.0:9000"])
def test_the_health_check_follows_the_http_address(address):
    container = start(f"--env=HAYASE_HTTP_ADDRESS={address}", "--env=http_proxy=http://127.0.0.1:1")
    assert podman("exec", container, "hayase", "health") == "ready"


def test_a_node_without_its_quorum_is_not_healthy():
    voters = "--env=KAFKA_CONTROLLER_QUORUM_VOTERS=1@localhost:9093,2@localhost:9094"
    container = podman("run", "--detach", voters, IMAGE)
    wait_for("the HTTP listener", lambda: "metrics are at" in log_of(container))
    assert not is_healthy(container)


def test_the_compose_file_makes_a_cluster_that_survives_a_node(compose):
    file = f"--file={PACKAGING}/compose.yaml"
    compose(file, "up", "--detach")
    nodes = [f"hayase-node-{id}-1" for id in (1, 2, 3)]
    wait_until_healthy(*nodes)
    write("localhost:9092", "one")
    stop(nodes[0])
    write("localhost:9094", "two")
    podman("stop", "--time=0", *nodes)
    compose(file, "down")
    compose(file, "up", "--detach")
    wait_until_healthy(*nodes)
    assert read("localhost:9096") == ["one", "two"]


def test_a_compose_file_for_kafkas_image_needs_only_another_image(compose, tmp_path):
    def node(id):
        return {
            "image": IMAGE,
            "hostname": f"kafka-{id}",
            "ports": [f"127.0.0.1:{id}9092:9092"],
            "environment": {
                "CLUSTER_ID": "MkU3OEVBNTcwNTJENDM2Qk",
                "KAFKA_NODE_ID": id,
                "KAFKA_PROCESS_ROLES": "broker,controller",
                "KAFKA_CONTROLLER_QUORUM_VOTERS": "1@kafka-1:9093,2@kafka-2:9093,3@kafka-3:9093",
                "KAFKA_CONTROLLER_LISTENER_NAMES": "CONTROLLER",
                "KAFKA_LISTENERS": "INSIDE://:19092,CONTROLLER://:9093,OUT://0.0.0.0:9092",
                "KAFKA_ADVERTISED_LISTENERS": f"INSIDE://kafka-{id}:19092,OUT://localhost:{id}9092",
                "KAFKA_LISTENER_SECURITY_PROTOCOL_MAP": ",".join(
                    f"{name}:PLAINTEXT" for name in ("INSIDE", "CONTROLLER", "OUT")
                ),
                "KAFKA_INTER_BROKER_LISTENER_NAME": "INSIDE",
                "KAFKA_NUM_PARTITIONS": 7,
                "KAFKA_LOG_DIRS": "/tmp/kraft-combined-logs",
                "KAFKA_HEAP_OPTS": "-Xmx1g",
            },
        }

    services = {f"kafka-{id}": node(id) for id in (1, 2, 3)}
    (tmp_path / "compose.yaml").write_text(json.dumps({"name": "old", "services": services}))
    compose(f"--file={tmp_path}/compose.yaml", "up", "--detach")
    wait_until_healthy(*[f"old-{name}-1" for name in services])
    write("localhost:19092", "one")
    assert read("localhost:39092") == ["one"]
    assert "with 7 partitions" in run("kcat", "-b", "localhost:29092", "-L")
