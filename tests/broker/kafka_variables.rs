//! The environment variables of Kafka's container images.

use kafka_protocol::messages::MetadataRequest;

use crate::support::*;

fn with_variables(variables: &[(&str, &str)]) -> BrokerBuilder {
    let with = |builder: BrokerBuilder, (name, value): &(&str, &str)| builder.env(name, value);
    variables.iter().fold(Broker::builder(), with)
}

fn setting_of_new_topic(broker: &Broker, key: &str) -> serde_json::Value {
    let shell = Shell(broker.address().to_string());
    shell.ok("topic create t --if-not-exists");
    shell.json("topic describe t --all")["config"][key].clone()
}

fn cluster_id(broker: &Broker) -> String {
    let metadata = broker.client().call(12, &MetadataRequest::default());
    metadata.cluster_id.unwrap().to_string()
}

#[test]
fn they_win_over_the_file_and_lose_to_our_own() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "log.retention.ms=1000000\nlog.roll.ms=1000000").unwrap();
    let builder = with_variables(&[
        ("KAFKA_LOG_RETENTION_HOURS", "2"),
        ("KAFKA_LOG_ROLL_MS", "2000000"),
        ("HAYASE_LOG_ROLL_HOURS", "3"),
        ("KAFKA_CFG_MESSAGE_MAX_BYTES", "7000"),
        ("KAFKA_CONFIG_PROVIDERS", "env"),
        (
            "KAFKA_CONFIG_PROVIDERS_ENV_CLASS",
            "org.apache.kafka.common.config.provider.EnvVarConfigProvider",
        ),
        ("KAFKA_BROKER_RACK", "${env:KAFKA_LOG_RETENTION_HOURS}"),
    ]);
    let broker = builder.file(file.path().to_owned()).start();
    assert_eq!(setting_of_new_topic(&broker, "retention.ms"), "7200000");
    assert_eq!(setting_of_new_topic(&broker, "segment.ms"), "10800000");
    assert_eq!(setting_of_new_topic(&broker, "max.message.bytes"), "7000");
}

#[test]
fn those_that_are_no_settings_of_this_broker_never_stop_it() {
    let broker = with_variables(&[
        ("KAFKA_OPTS", "-Djava.security.auth.login.config=/jaas"),
        ("KAFKA_HEAP_OPTS", "-Xmx1g"),
        ("KAFKA_JMX_PORT", "9101"),
        ("KAFKA_LOG4J_ROOT_LOGLEVEL", "WARN"),
        ("KAFKA_PORT", "tcp://service:9092"),
        ("KAFKA_PORT_9092_TCP_ADDR", "10.0.0.1"),
        ("KAFKA_SSL_SERVICE_PORT", "9093"),
        ("KAFKA_SECURITY_PROTOCOL", "SASL_SSL"),
        ("KAFKA_SASL_MECHANISM", "PLAIN"),
        ("KAFKA_SASL_JAAS_CONFIG", "a client's"),
        ("KAFKA_SSL_TRUSTSTORE_LOCATION", "/ca.pem"),
        ("KAFKA_AUTHORIZER_CLASS_NAME", ""),
        ("KAFKA_NUM_PARTITION", "7"),
        ("CLUSTER_ID", ""),
    ])
    .start();
    let log = broker.stderr();
    let warnings = Vec::from_iter(log.lines().filter(|line| line.contains("WARN")));
    assert!(
        matches!(warnings[..], [misspelt, unused]
            if misspelt.contains("did you mean num.partitions?") && unused.contains("login.config")),
        "{log}"
    );
    assert_eq!(cluster_id(&broker).len(), 22);
}

#[test]
fn a_protection_that_cannot_be_given_stops_the_start() {
    for (name, value, problem) in [
        ("KAFKA_PRINCIPAL_BUILDER_CLASS", "com.example.Own", "Java"),
        ("KAFKA_SSL_CLIENT_AUTH", "required", "ssl.client.auth"),
        ("KAFKA_LOG_RETENTION_MS", "for ever", "bad value"),
    ] {
        let mut broker = with_variables(&[(name, value)]).build();
        assert!(broker.try_start_again().is_err(), "{name}");
        let said = broker.stderr();
        assert!(said.contains(name) && said.contains(problem), "{said}");
    }
}

#[test]
fn cluster_id_names_a_new_cluster_and_no_other() {
    let mut broker = with_variables(&[("CLUSTER_ID", "first")]).start();
    assert_eq!(cluster_id(&broker), "first");
    broker.set_env("CLUSTER_ID", "second");
    broker.restart();
    assert_eq!(cluster_id(&broker), "first");
    broker.wait_for_log("the cluster keeps its id first");
}

#[test]
fn in_the_image_a_temporary_broker_gets_none_of_the_settings() {
    let runs = |container: &str| {
        let mut command = hayase();
        command.args("bench latency --duration 100ms --warmup 0s --allow-missed-rate".split(' '));
        command.envs([
            ("HAYASE_CONTAINER", container),
            ("HAYASE_NUM_PARTITIONS", "none"),
        ]);
        command.output().unwrap().status.success()
    };
    assert!(runs("true") && !runs("false"));
}
