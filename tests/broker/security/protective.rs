//! Settings that would protect access or data, and are not acted on.

use super::{Files, refusal};
use crate::support::*;

#[test]
fn each_stops_the_start_of_a_plain_broker() {
    let files = Files::new();
    let users = format!("sasl.jaas.config={}", accepting(&[("ann", "hers")]));
    for line in [
        // Kafka's, which we lack.
        "principal.builder.class=com.example.ByAddress",
        "sasl.server.callback.handler.class=com.example.Directory",
        "listener.name.plaintext.principal.builder.class=com.example.ByAddress",
        "client.quota.callback.class=com.example.Tenants",
        "alter.config.policy.class.name=com.example.Policy",
        "delegation.token.secret.key=key",
        "remote.log.storage.system.enable=true",
        "log.message.timestamp.difference.max.ms=1000",
        // Ours, where they would do nothing.
        "ssl.client.auth=required",
        "listener.name.plaintext.ssl.client.auth=required",
        "listener.name.plaintxt.ssl.client.auth=required",
        "ssl.keystore.location=/node.pem",
        &users,
        "sasl.enabled.mechanisms=SCRAM-SHA-512",
        "listener.name.plaintext.sasl.enabled.mechanisms=SCRAM-SHA-512",
        "sasl.mechanism.inter.broker.protocol=PLAIN",
        "ssl.enabled.protocols=TLSv1.3",
        "allow.everyone.if.no.acl.found=false",
        // Misspelt, or meant for a topic, a client or a plug-in.
        "log.retention.hour=-1",
        "retention.ms=-1",
        "kafka.retention.ms=-1",
        "log.retention=-1",
        "log.retention.weeks=52",
        "offsets.retention.days=30",
        "kafka.delete.topic.enable=false",
        "kafka.delete.topic.enabled=false",
        "KAFKA_ALLOW_EVERYONE_IF_NO_ACL_FOUND=false",
        "HAYASE_AUTO_CREATE_TOPICS_ENABLE=false",
        "log.cleanup.polcy=compact",
        "min.insync.replica=2",
        "delete.topic.enabled=false",
        "super.user=User:admin",
        "log.dris=/data",
        "security.protocol=SASL_SSL",
        "ssl.crl.location=/revoked.pem",
        "listeners.name.plaintext.ssl.client.auth=required",
        "java.security.auth.login.config=/jaas.conf",
        "opa.authorizer.url=http://policies",
    ] {
        let said = refusal(files.broker(line), line);
        assert!(said.contains(line.split('=').next().unwrap()), "{said}");
    }
    let misspelt = Broker::builder().env("HAYASE_LOG_RETENTION_HOUR", "-1");
    assert!(refusal(misspelt, "a variable").contains("did you mean log.retention.hours?"));
}

#[test]
fn harmless_ones_do_not() {
    let harmless = "\
        num.io.threads=8\nnum.io.thread=8\nvendor.mode=1\nvendor.encryption.enable=false\n\
        zookeeper.set.acl=true\nlog.local.retention.ms=1\nunclean.leader.election.enable=false\n\
        principal.builder.class=\
        org.apache.kafka.common.security.authenticator.DefaultKafkaPrincipalBuilder\n\
        connections.max.reauth.ms=0\ncreate.topic.policy.class.name=\n\
        max.connection.creation.rate=2147483647\nremote.log.storage.system.enable=false\n\
        ssl.client.auth=none\nssl.protocol=TLSv1.2\nssl.secure.random.implementation=SHA1PRNG\n\
        sasl.login.refresh.window.factor=0.8\nlog.retention.check.seconds=5\n\
        listener.name.plaintext.num.network.threads=2\nallow.everyone.if.no.acl.found=true\n\
        listener.name.controller.ssl.client.auth=required\n\
        cruise.control.metrics.reporter.ssl.truststore.location=/ca.pem\n\
        config.providers.unlisted.class=com.example.Vault\n\
        config.providers.unlisted.param.address=vault";
    let files = Files::new();
    for protocol in ["PLAINTEXT", "SASL_PLAINTEXT"] {
        let builder = files
            .broker(harmless)
            .env("HAYASE_SSL_PORT", "tcp://service:9093");
        (builder
            .set(super::MAP, format!("PLAINTEXT:{protocol}"))
            .start())
        .stop();
    }
}

#[test]
fn each_stops_a_client() {
    let (files, broker) = (Files::new(), Broker::start());
    let shell = Shell(broker.address().to_string());
    shell.ok("topic create t");
    let with = |command, lines| {
        format!(
            "{command} --command-config {}",
            files.write("client", lines)
        )
    };
    for (command, lines, key) in [
        ("topic list", "securty.protocol=SSL", "security.protocol"),
        ("topic list", "SECURITY_PROTOCOL=SSL", "security.protocol"),
        (
            "topic list",
            "producer.security.protocol=SSL",
            "security.protocol",
        ),
        (
            "topic list",
            "ssl.truststore.location=/ca",
            "ssl.truststore",
        ),
        ("topic list", "sasl.password=hers", "sasl.password"),
        (
            "consume t -e",
            "isolation.level=read_committed",
            "--isolation-level",
        ),
        ("produce t", "transactional.id=mine", "transactional.id"),
        (
            "produce t",
            "producer.transactional.id=mine",
            "transactional.id",
        ),
        (
            "topic list",
            "KAFKA_SECURITY_PROTOCOL=SSL",
            "security.protocol",
        ),
        (
            "topic list",
            "security.protocol=PLAINTEXT\nconsumer.security.protocol=SSL",
            "security.protocol",
        ),
        ("topic list", "KAFKA_SASL_PASSWORD=hers", "sasl.password"),
        (
            "consume t -e",
            "consumer.isolation.level=read_committed",
            "--isolation-level",
        ),
        (
            "consume t -e",
            "KAFKA_ISOLATION_LEVEL=read_committed",
            "--isolation-level",
        ),
    ] {
        let errors = shell.run(&with(command, lines), b"", 1);
        assert!(
            errors.contains(key) && !errors.contains("warning"),
            "{errors}"
        );
    }
    let unused = "security.protocol=PLAINTEXT\nssl.truststore.location=/ca\nsasl.password=hers";
    shell.warns(
        &with("topic list", unused),
        "not ssl.truststore.location, sasl.password",
    );
    let shared = "acks=all\nproducer.security.protocol=PLAINTEXT\n\
                  consumer.isolation.level=read_committed\n\
                  isolation.level=read_committed\ntransactional.id=mine\n\
                  security.protocol=PLAINTEXT\nssl.endpoint.identification.algorithm=https";
    shell.ok(&with("topic list", shared));
    shell.ok(&with(
        "consume t -e --isolation-level read_committed",
        shared,
    ));
}
