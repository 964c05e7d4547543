"""Key stores and certificates from the usual recipes, made by the real keytool and OpenSSL."""

import pytest
from harness.brokers import Kafka, kind_of_broker
from harness.system import HAYASE, failure_of, free_port, kafka_tool, require, run

pytestmark = pytest.mark.xdist_group("stores")

PASSWORD = "s3cret1"
# `openssl x509 -req` makes X.509 version 1 before OpenSSL 3.2, and no alternative names in any.
RECIPES = f"""
set -e
keytool() {{ command keytool -J-XX:TieredStopAtLevel=1 -noprompt -storepass {PASSWORD} "$@"; }}
sign() {{ openssl x509 -req -in $1.csr -out $1.crt -CA $2.crt -CAkey $2.key -days 2 "${{@:3}}"; }}
request() {{ openssl req -newkey rsa:2048 -nodes -keyout $1.key -out $1.csr -subj /CN=$2; }}
itself() {{ openssl req -x509 -newkey rsa:2048 -nodes -keyout $1.key -out $1.crt -subj /CN=$2; }}

itself ca authority
itself own localhost
request plain localhost && sign plain ca
request elsewhere elsewhere && sign elsewhere ca -extfile <(echo basicConstraints=CA:FALSE)
request expired localhost && sign expired ca -days -1
request forged localhost && sign forged elsewhere && cat elsewhere.crt >>forged.crt
request middle middle && sign middle ca -extfile <(echo basicConstraints=CA:TRUE)
request deep localhost && sign deep middle && cat middle.crt >>deep.crt
for name in own plain elsewhere expired forged deep; do cat $name.key $name.crt >$name.pem; done
cat ca.crt own.crt elsewhere.crt >trusted.pem

encrypt() {{ openssl pkcs8 -topk8 -in plain.key -passout pass:{PASSWORD} "$@" | cat - plain.crt; }}
encrypt >aes.pem
encrypt -v1 PBE-SHA1-3DES >des.pem
bundle() {{ openssl pkcs12 -export -in deep.crt -inkey deep.key -passout pass:{PASSWORD} "$@"; }}
bundle -out openssl.p12
bundle -out legacy.p12 -legacy

keytool -genkeypair -keystore signed.jks -storetype JKS -keypass {PASSWORD}2 -keyalg RSA \
    -dname CN=localhost
keytool -certreq -keystore signed.jks -keypass {PASSWORD}2 -file signed.csr && sign signed ca
cat signed.crt ca.crt >reply.crt
keytool -importcert -keystore signed.jks -keypass {PASSWORD}2 -file reply.crt
keytool -genkeypair -keystore ec.jks -keyalg EC -dname CN=localhost
keytool -exportcert -keystore ec.jks -rfc >>trusted.pem
keytool -importcert -keystore trust.jks -storetype JKS -file ca.crt
keytool -importcert -keystore trust.p12 -file ca.crt
"""


def store(home, kind, name):
    extension = name.split(".")[1]
    java_type = {"jks": "JKS", "p12": "PKCS12"}.get(extension, "PEM")
    settings = {f"ssl.{kind}.location": home / name, f"ssl.{kind}.type": java_type}
    if java_type != "PEM":
        settings[f"ssl.{kind}.password"] = PASSWORD
    key_password = {"signed.jks": f"{PASSWORD}2", "aes.pem": PASSWORD, "des.pem": PASSWORD}
    return settings | ({"ssl.key.password": key_password[name]} if name in key_password else {})


GOOD = ["plain.pem", "own.pem", "deep.pem", "aes.pem", "des.pem"]
GOOD += ["openssl.p12", "legacy.p12", "signed.jks", "ec.jks"]
BAD = {"elsewhere.pem": "alternative names", "expired.pem": "xpired", "forged.pem": "certificate"}


class Listeners:
    """A broker with a listener for each key store, all of which ask for a client's certificate."""

    def __init__(self, kind, home):
        self.home, self.broker = home, kind(home, {})
        # Java does not read OpenSSL's default encryption.
        unread = ["aes.pem"] if kind is Kafka else []
        self.ports = {name: free_port() for name in [*GOOD, *BAD] if name not in unread}
        names = {name: name.replace(".", "").upper() for name in self.ports}
        listeners = {"PLAINTEXT": self.broker.port, "CONTROLLER": self.broker.controller_port}
        listeners |= {names[name]: port for name, port in self.ports.items()}
        protocols = {name: "SSL" if name in names.values() else "PLAINTEXT" for name in listeners}
        settings = {
            "listeners": ",".join(f"{name}://localhost:{at}" for name, at in listeners.items()),
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "controller.listener.names": "CONTROLLER",
            "ssl.client.auth": "required",
            **store(home, "truststore", "trusted.pem"),
        }
        for name, listener in names.items():
            for key, value in store(home, "keystore", name).items():
                settings[f"listener.name.{listener.lower()}.{key}"] = value
        self.broker.settings = settings

    def flags(self, server, own, trusted="trusted.pem", **changes):
        settings = store(self.home, "keystore", own) | store(self.home, "truststore", trusted)
        settings |= {key.replace("_", "."): value for key, value in changes.items()}
        file = self.home / "client.properties"
        lines = (f"{key}={value}\n" for key, value in settings.items())
        file.write_text("security.protocol=SSL\n" + "".join(lines))
        return ["--bootstrap-server", f"localhost:{self.ports[server]}", "--command-config", file]


@pytest.fixture(scope="module")
def listeners(request, tmp_path_factory):
    require("openssl", "keytool")
    home = tmp_path_factory.mktemp("stores")
    run("bash", "-c", f'cd "$0"\n{RECIPES}', home)
    listeners = Listeners(kind_of_broker(request), home)
    with listeners.broker:
        listeners.broker.create_topic("reached", 1)
        yield listeners


@pytest.mark.parametrize("name", GOOD)
def test_a_store_serves_a_broker_and_our_client(name, listeners):
    server = name if name in listeners.ports else "plain.pem"
    assert "reached" in run(HAYASE, "topic", "list", *listeners.flags(server, name))


@pytest.mark.parametrize(
    ("server", "own", "trusted"),
    [("signed.jks", "plain.pem", "trust.jks"), ("openssl.p12", "ec.jks", "trust.p12")],
)
def test_javas_client_and_ours_take_the_same_file(server, own, trusted, listeners):
    flags = listeners.flags(server, own, trusted)
    assert "reached" in kafka_tool("TopicCommand", "--list", *flags)
    assert "reached" in run(HAYASE, "topic", "list", *flags)


@pytest.mark.parametrize("name", BAD)
def test_the_host_the_dates_and_the_chain_are_still_checked(name, listeners):
    assert BAD[name] in failure_of(HAYASE, "topic", "list", *listeners.flags(name, "plain.pem"))
    if name != "elsewhere.pem":
        assert "TLS" in failure_of(HAYASE, "topic", "list", *listeners.flags("plain.pem", name))


def test_a_wrong_password_is_named(listeners):
    for own, key, expected in [
        ("signed.jks", "ssl_keystore_password", "its password is wrong"),
        ("signed.jks", "ssl_key_password", "ssl.key.password is wrong"),
        ("openssl.p12", "ssl_keystore_password", "its password is wrong"),
        ("aes.pem", "ssl_key_password", "ssl.key.password is wrong"),
    ]:
        flags = listeners.flags("plain.pem", own, **{key: "a-guess"})
        said = failure_of(HAYASE, "topic", "list", *flags)
        assert expected in said and own in said and "a-guess" not in said
