"""Logins and ACLs. The nodes, and Java's producer and consumer, use SCRAM on a listener of its own.

The other clients stay anonymous. ACLs allow them everything but one topic.
"""

from collections.abc import Iterator

from launcher.node import jaas, scram_login
from launcher.system import run

from . import wire
from .load import TOPIC
from .proxy import ProxiedStage
from .stage import Machine
from .writers import GROUP, Writers

SECURED_PORT = 9095
USER, NODES = "java", "node"
PASSWORD = "only-for-this-run"
FORBIDDEN = "forbidden"
TOPIC_AUTHORIZATION_FAILED = 29


def is_denied(node: Machine, topic: str) -> bool:
    error, _ = wire.latest_offset(node.address, topic, 0, is_stable=False)
    return error == TOPIC_AUTHORIZATION_FAILED


class SecuredWriters(Writers, ProxiedStage):
    peer_port = SECURED_PORT

    def settings(self, node: Machine) -> dict[str, str]:
        settings, listener = super().settings(node), f"SECURED://{node.network.host}:{SECURED_PORT}"
        added = {
            "listeners": listener,
            "advertised.listeners": listener,
            "listener.security.protocol.map": "SECURED:SASL_PLAINTEXT",
        }
        settings |= {key: f"{settings[key]},{more}" for key, more in added.items()}
        return settings | {
            "inter.broker.listener.name": "SECURED",
            "sasl.mechanism.inter.broker.protocol": "SCRAM-SHA-256",
            "sasl.jaas.config": jaas(NODES, PASSWORD),
            "connections.max.reauth.ms": "5000",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": f"User:{NODES}",
        }

    def secured_bootstrap(self) -> str:
        return ",".join(f"{node.network.host}:{SECURED_PORT}" for node in self.nodes)

    def java_connection(self) -> tuple[str, list[str]]:
        return self.secured_bootstrap(), scram_login(USER, PASSWORD)

    def start_load(self) -> None:
        properties = self.home / "admin.properties"
        properties.write_text("\n".join(scram_login(NODES, PASSWORD)))
        connection = ["-b", self.secured_bootstrap(), f"--command-config={properties}"]
        hayase, everything = self.cluster.hayase, "--topic=* --group=* --transactional-id=*"
        run(hayase, "user", "create", USER, *connection, stdin=PASSWORD)
        for acl in [
            f"--allow={USER} --producer --consumer --topic={TOPIC} --group={GROUP}",
            f"--deny=ANONYMOUS --operation=all --topic={FORBIDDEN}",
            f"--allow=ANONYMOUS --operation=all {everything}",
            # Not ClusterAction, which would allow ListOffsets on every topic.
            "--allow=ANONYMOUS --operation=alter,alter-configs,describe-configs --cluster",
        ]:
            run(hayase, "acl", "add", *acl.split(), *connection)
        self.cluster.wait_for("the ACLs", lambda: not any(is_denied(n, TOPIC) for n in self.nodes))
        self.lenient: set[int] = set()
        super().start_load()

    def settle(self) -> None:
        def ask_all() -> bool:
            self.lenient.update(node.id for node in self.nodes if not is_denied(node, FORBIDDEN))
            return True

        self.cluster.wait_for("each node's answer to a forbidden request", ask_all)
        super().settle()

    def broken_promises(self) -> Iterator[str]:
        yield from super().broken_promises()
        yield from (f"allowed: node {id} ignored an ACL" for id in sorted(self.lenient))
