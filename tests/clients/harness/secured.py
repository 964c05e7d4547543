"""A broker with SASL_SSL and mutual TLS listeners and ACLs, and the ways to reach it."""

import contextlib
from dataclasses import dataclass

from .brokers import Kafka
from .system import HAYASE, free_port, require, run

LOGIN_MODULES = {
    "PLAIN": "org.apache.kafka.common.security.plain.PlainLoginModule",
    "SCRAM-SHA-256": "org.apache.kafka.common.security.scram.ScramLoginModule",
    "SCRAM-SHA-512": "org.apache.kafka.common.security.scram.ScramLoginModule",
}
PASSWORDS = {"admin": "the admin's secret", "alice": "alice,s3cret"}


def issue(home, name, *options):
    """Makes NAME.crt, and NAME.pem with the key as well. Without options it signs itself."""
    key, certificate = home / f"{name}.key", home / f"{name}.crt"
    run(
        *["openssl", "req", "-x509", "-days", "2", "-nodes"],
        *["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"],
        *["-subj", f"/CN={name}", "-keyout", key, "-out", certificate, *options],
    )
    (home / f"{name}.pem").write_text(key.read_text() + certificate.read_text())


@dataclass
class Door:
    """A listener, and what a client presents there: the security options of drivers/README.md."""

    address: str
    options: dict

    def properties(self):
        ca, identity, mechanism = map(self.options.get, ["ca", "identity", "mechanism"])
        lines = [f"security.protocol={'SASL_' * bool(mechanism)}{'SSL' if ca else 'PLAINTEXT'}"]
        for store, file in ("truststore", ca), ("keystore", identity):
            lines += [f"ssl.{store}.type=PEM", f"ssl.{store}.location={file}"] * bool(file)
        if mechanism:
            lines += [
                f"sasl.mechanism={mechanism}",
                f"sasl.jaas.config={LOGIN_MODULES[mechanism]} required \\",
                '  username="{user}" \\\n  password="{password}";'.format(**self.options),
            ]
        return "\n".join(lines) + "\n"

    def flags(self, folder, more=""):
        """For Hayase's subcommands and Kafka's tools alike."""
        file = folder / f"client-{len(list(folder.iterdir()))}.properties"
        file.write_text(self.properties() + more)
        return ["--bootstrap-server", self.address, "--command-config", file]


class Secured:
    """The broker's own address is a plain one, where everybody is a super user."""

    def __init__(self, kind, home):
        require("openssl")
        self.home, self.ca = home, home / "ca.crt"
        issue(home, "ca")
        issue(home, "stranger")
        signed = ["-CA", self.ca, "-CAkey", home / "ca.key", "-addext", "basicConstraints=CA:FALSE"]
        issue(home, "broker", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
        issue(home, "carol", *signed)
        self.broker = kind(home, {})
        self.sasl, self.mutual = (f"127.0.0.1:{free_port()}" for _ in range(2))
        listeners = f"PLAINTEXT://{self.broker.address},SASL_SSL://{self.sasl},SSL://{self.mutual}"
        settings = {
            "listeners": listeners,
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": home / "broker.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.ca,
            "listener.name.ssl.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": ",".join(LOGIN_MODULES),
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:admin;User:ANONYMOUS",
            "group.initial.rebalance.delay.ms": 0,
            "offsets.topic.num.partitions": 1,
        }
        if kind is Kafka:
            settings["listeners"] += f",CONTROLLER://127.0.0.1:{self.broker.controller_port}"
            protocols = "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL,CONTROLLER:PLAINTEXT"
            settings["listener.security.protocol.map"] = protocols
            # Sessions this short make our client renew them.
            settings["connections.max.reauth.ms"] = 3000
            for mechanism, module in LOGIN_MODULES.items():
                users = f' user_alice="{PASSWORDS["alice"]}"' * (mechanism == "PLAIN")
                key = f"listener.name.sasl_ssl.{mechanism.lower()}.sasl.jaas.config"
                settings[key] = f"{module} required{users};"
        self.broker.settings = settings

    def manage(self, line, stdin=""):
        return run(HAYASE, *line.split(), "-b", self.broker.address, stdin=stdin)

    def login(self, user="alice", mechanism="SCRAM-SHA-512", **changes):
        options = {"ca": self.ca, "mechanism": mechanism, "user": user}
        return Door(self.sasl, options | {"password": PASSWORDS.get(user)} | changes)

    def certified(self, name="carol"):
        return Door(self.mutual, {"ca": self.ca, "identity": self.home / f"{name}.pem"})


@contextlib.contextmanager
def secured_broker(kind, home):
    """alice, and carol by her certificate, may use the topics that start with `open-`."""
    secured = Secured(kind, home)
    with secured.broker:
        for user, password in PASSWORDS.items():
            secured.manage(f"user create {user}", stdin=password)
        both = "acl add --allow alice --allow CN=carol"
        secured.manage(f"{both} --producer --topic open- --prefixed")
        secured.manage(f"{both} --operation read --topic open- --prefixed")
        secured.manage(f"{both} --operation read --group *")
        yield secured
