"""OAUTHBEARER through Java's and librdkafka's clients, with an issuer of the test's own."""

import base64
import json
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from confluent_kafka import Producer
from harness.brokers import kind_of_broker
from harness.secured import issue
from harness.system import DEADLINE_S, HAYASE, failure_of, free_port, kafka_tool, require, run

pytestmark = pytest.mark.xdist_group("oauth")

CLASSES = "org.apache.kafka.common.security.oauthbearer"
LIFETIME_S = 4


def encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        modulus = run("openssl", "rsa", "-in", self.server.key, "-noout", "-modulus").split("=")[1]
        key = {"kty": "RSA", "kid": "1", "n": encoded(bytes.fromhex(modulus)), "e": "AQAB"}
        self.answer(200, {"keys": [key | {"use": "sig", "crv": None}]})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        user, secret = base64.b64decode(self.headers["Authorization"][6:]).decode().split(":")
        if secret != "s3cret":
            return self.answer(401, {"error": "invalid_client"})
        now = int(time.time())
        claims = {"iss": "us", "aud": "kafka", "sub": user, "iat": now, "exp": now + LIFETIME_S}
        parts = [{"alg": "RS256", "kid": "1"}, claims]
        signed = ".".join(encoded(json.dumps(part).encode()) for part in parts)
        command = ["openssl", "dgst", "-sha256", "-sign", self.server.key]
        signature = subprocess.check_output(command, input=signed.encode())
        self.server.users.append(user)
        return self.answer(200, {"access_token": f"{signed}.{encoded(signature)}"})

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(json.dumps(body))))
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def issuer(tmp_path_factory):
    """On HTTPS, with a certificate that signs itself."""
    require("openssl")
    home = tmp_path_factory.mktemp("issuer")
    issue(home, "localhost")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(home / "localhost.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.key, server.ca, server.users = home / "signing.key", home / "localhost.crt", []
        server.url = f"https://localhost:{server.server_port}"
        server.jaas = (
            f"{CLASSES}.OAuthBearerLoginModule required "
            f'ssl.truststore.type="PEM" ssl.truststore.location="{server.ca}"'
        )
        run("openssl", "genrsa", "-out", server.key, "2048")
        threading.Thread(target=server.serve_forever).start()
        with pytest.MonkeyPatch.context() as patch:
            allowed = f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={server.url}/"
            patch.setenv("JAVA_TOOL_OPTIONS", allowed)
            yield server
        server.shutdown()


@pytest.fixture(scope="module")
def door(issuer, request, tmp_path_factory):
    """The address of a broker's listener that takes the issuer's tokens."""
    broker, address = kind_of_broker(request)(tmp_path_factory.mktemp("oauth"), {}), free_port()
    own = "listener.name.oauth.oauthbearer"
    broker.settings = {
        "listeners": f"PLAINTEXT://{broker.address},OAUTH://127.0.0.1:{address},"
        f"CONTROLLER://127.0.0.1:{broker.controller_port}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,"
        "OAUTH:SASL_PLAINTEXT",
        "controller.listener.names": "CONTROLLER",
        "sasl.enabled.mechanisms": "OAUTHBEARER",
        f"{own}.sasl.jaas.config": f'{issuer.jaas} unsecuredLoginStringClaim_sub="none";',
        f"{own}.sasl.server.callback.handler.class": (
            f"{CLASSES}.OAuthBearerValidatorCallbackHandler"
        ),
        "sasl.oauthbearer.jwks.endpoint.url": f"{issuer.url}/",
        "sasl.oauthbearer.expected.issuer": "us",
        "sasl.oauthbearer.expected.audience": "kafka",
        "connections.max.reauth.ms": 3_600_000,
    }
    with broker:
        broker.create_topic("t", 1)
        yield f"127.0.0.1:{address}"


def properties(issuer, folder, user, secret="s3cret"):
    file = folder / "client.properties"
    file.write_text(f"""
        security.protocol=SASL_PLAINTEXT
        sasl.mechanism=OAUTHBEARER
        sasl.login.callback.handler.class={CLASSES}.OAuthBearerLoginCallbackHandler
        sasl.oauthbearer.token.endpoint.url={issuer.url}/
        sasl.jaas.config={issuer.jaas} clientId="{user}" clientSecret="{secret}";
        sasl.login.refresh.window.factor=0.5
        sasl.login.refresh.buffer.seconds=0
        sasl.login.refresh.min.period.seconds=0
    """)
    return file


def test_javas_producer_outlasts_its_first_token(issuer, door, tmp_path):
    load = f"--topic t --record-size 10 --throughput 20 --num-records {20 * (LIFETIME_S + 2)}"
    flags = ["--bootstrap-server", door, "--command-config", properties(issuer, tmp_path, "java")]
    assert "120 records sent" in kafka_tool("ProducerPerformance", *load.split(), *flags)
    assert issuer.users.count("java") > 1


def test_librdkafkas_producer_outlasts_its_first_token(issuer, door):
    settings = {"method": "oidc", "client.id": "librdkafka", "client.secret": "s3cret"}
    settings["token.endpoint.url"] = f"{issuer.url}/"
    producer = Producer(
        {f"sasl.oauthbearer.{key}": value for key, value in settings.items()}
        | {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "OAUTHBEARER"}
        | {"bootstrap.servers": door, "https.ca.location": str(issuer.ca)}
    )
    errors, end = [], time.monotonic() + LIFETIME_S + 2
    while time.monotonic() < end:
        producer.produce("t", "value", on_delivery=lambda error, _: errors.append(error))
        assert producer.flush(DEADLINE_S) == 0
        producer.poll(0.1)
    assert set(errors) == {None} and issuer.users.count("librdkafka") > 1


def test_our_client_takes_javas_file(issuer, door, tmp_path):
    command = [HAYASE, "topic", "list", "-b", door, "--command-config"]
    assert "t" in run(*command, properties(issuer, tmp_path, "ours")).split()
    assert "invalid_client" in failure_of(*command, properties(issuer, tmp_path, "ours", "guess"))
    file = properties(issuer, tmp_path, "ours")
    issue(tmp_path, "stranger")
    file.write_text(file.read_text().replace(str(issuer.ca), str(tmp_path / "stranger.crt")))
    assert "ssl.truststore.location" in failure_of(*command, file)
