"""The Helm chart: what it renders, and the cluster that this gives."""

import json

import pytest
from launcher.system import Failure, run, wait_for
from podman import IMAGE, PACKAGING, podman
from pods import Pods, render

PASSWORD = "p4$$ w(o)rd"


def make_secrets(home, domain):
    tls, sasl = home / "tls", home / "sasl"
    tls.mkdir()
    sasl.mkdir()
    new = ["openssl", "req", "-x509", "-days", 1, "-nodes", "-newkey", "rsa:2048"]
    run(*new, "-subj", "/CN=authority", "-keyout", home / "ca.key", "-out", tls / "ca.crt")
    run(
        *[*new, "-subj", "/CN=node", "-CA", tls / "ca.crt", "-CAkey", home / "ca.key"],
        *["-addext", "basicConstraints=CA:FALSE", "-addext", f"subjectAltName=DNS:*.{domain}"],
        *["-keyout", tls / "tls.key", "-out", tls / "tls.crt"],
    )
    (tls / "tls.key").chmod(0o644)
    (sasl / "node-password").write_text("of the nodes")
    (sasl / "admin-password").write_text(PASSWORD)


def test_it_lints():
    run("helm", "lint", "--strict", PACKAGING / "chart", "--set=image.repository=hayase")


@pytest.mark.parametrize(
    "values, problem",
    [
        ("tls: {secret: a}", "secret"),
        ("replicas: 1", "lower voters first"),
        ("settings: {log.flush.interval.messages: 9223372036854775807}", "quotes"),
    ],
)
def test_it_refuses(values, problem):
    with pytest.raises(Failure, match=f"(?s)Error:.*{problem}"):
        render(values)


def test_every_selector_finds_the_pods():
    objects = render("metrics: {podMonitor: true}")
    labels = objects["StatefulSet", "logs-hayase"]["spec"]["template"]["metadata"]["labels"]
    for it in objects.values():
        selector = it["spec"].get("selector") or it["spec"]["podSelector"]
        assert selector.get("matchLabels", selector) == labels
    assert {"PodDisruptionBudget", "PodMonitor"} <= {kind for kind, _ in objects}


@pytest.mark.parametrize("protocol", ["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"])
def test_three_pods_start_cold_and_keep_their_records(protocol, tmp_path):
    values = "settings: {log.retention.ms: 86400000000, num: {partitions: 2}, broker.rack: $(A)}\n"
    client = f"security.protocol={protocol}\n"
    if "SSL" in protocol:
        values += "tls: {secretName: tls}\n"
        client += "ssl.truststore.type=PEM\nssl.truststore.location=/home/tls/ca.crt\n"
    if "SASL" in protocol:
        values += "sasl: {secretName: sasl}\n"
        client += "sasl.mechanism=SCRAM-SHA-256\nsasl.jaas.config=ScramLoginModule required "
        client += f'username="admin" password="{PASSWORD}";\n'
    pods = Pods(render(values), tmp_path)
    make_secrets(tmp_path, pods.domain)
    (tmp_path / "client").write_text(client)

    def hayase(line, stdin=""):
        options = ["--rm", "--interactive", "--user=0", "--network=pods", f"-v{tmp_path}:/home"]
        connection = ["-b", f"{pods.name(1)}.{pods.domain}:9092", "--command-config=/home/client"]
        return podman("run", *options, IMAGE, *line.split(), *connection, stdin=stdin)

    def start_cold():
        podman("rm", "--all", "--force", "--time=0")
        pods.start(2)
        wait_for("the first pod to be live", lambda: pods.passes(2, "livenessProbe"))
        assert not pods.passes(2, "readinessProbe")
        pods.start(0)
        pods.start(1)
        wait_for("all pods", lambda: all(pods.passes(it, "readinessProbe") for it in pods.ordinals))

    start_cold()
    hayase("produce words", "one\n")
    topic = json.loads(hayase("topic describe words --all --json"))
    assert topic["config"]["retention.ms"] == "86400000000"
    assert [sorted(it["replicas"]) for it in topic["partitions"]] == [[0, 1, 2]] * 2
    assert "hayase_ready 1" in pods.get(0, "http", "/metrics")[1]

    pods.start(0)
    wait_for("the new pod", lambda: pods.passes(0, "readinessProbe"))
    hayase("produce words", "two\n")
    start_cold()
    assert sorted(hayase("consume words -e").split()) == ["one", "two"]
