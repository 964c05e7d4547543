//! The defaults of the container image. They are not in a file or in variables of their own, because
//! each must give way to any source that sets the same thing under another key.

use super::entries::{ConfigEntry, ENV_PREFIX, Precedence};
use super::kafka_variables::is_kafka_setting;

/// The image sets this to `true`.
const CONTAINER_VARIABLE: &str = "HAYASE_CONTAINER";
pub const CONTAINER_HTTP_ADDRESS: &str = "127.0.0.1:9404";

/// A key, its value, and the other keys that turn this default off.
const DEFAULTS: [(&str, &str, &[&str]); 4] = [
    ("listeners", "PLAINTEXT://:9092", &[]),
    // For clients on the host, through a published port.
    (
        "advertised.listeners",
        "PLAINTEXT://localhost:9092",
        &["listeners", "controller.quorum.voters"],
    ),
    // The volume of the `apache/kafka` image.
    ("log.dirs", "/var/lib/kafka/data", &["log.dir"]),
    ("http.address", CONTAINER_HTTP_ADDRESS, &[]),
];

fn is_container(env: &[(String, String)]) -> bool {
    (env.iter()).any(|(name, value)| name == CONTAINER_VARIABLE && value == "true")
}

/// Whether a temporary broker may get one of the variables in `env`. Kafka's are meant for some other
/// broker. In the image so are ours, and with them it could join that broker's cluster.
pub fn is_inherited(variable: &str, env: &[(String, String)]) -> bool {
    !(is_kafka_setting(variable) || variable.starts_with(ENV_PREFIX) && is_container(env))
}

/// The entries that the image adds to those that are `given`.
pub(super) fn defaults(env: &[(String, String)], given: &[ConfigEntry]) -> Vec<ConfigEntry> {
    let applies = |(key, _, others): &(&str, &str, &[&str])| {
        is_container(env) && !(given.iter()).any(|it| it.key == *key || others.contains(&&*it.key))
    };
    let entry = |(key, value, _): (&str, &str, _)| ConfigEntry {
        key: key.to_owned(),
        value: value.to_owned(),
        precedence: Precedence::File,
        location: "the image's defaults".to_owned(),
    };
    DEFAULTS.into_iter().filter(applies).map(entry).collect()
}

#[cfg(test)]
mod tests {
    use crate::config::{Sources, load};

    /// The listeners, the advertised listeners and the data directory.
    fn outcome(variables: &str) -> String {
        let pairs = variables.split(' ').filter_map(|it| it.split_once('='));
        let pairs = [("HAYASE_CONTAINER", "true")].into_iter().chain(pairs);
        let env = Vec::from_iter(pairs.map(|(name, value)| (name.into(), value.into())));
        let sources = Sources {
            env,
            ..Sources::default()
        };
        let (config, warnings) = load(sources).unwrap();
        assert!(warnings.iter().all(|it| !it.0.contains("CONTAINER")));
        let keys = ["listeners", "advertised.listeners", "log.dirs", "log.dir"];
        let values = keys.iter().filter_map(|key| config.start_up.get(*key));
        Vec::from_iter(values.cloned()).join(" ")
    }

    #[test]
    fn each_default_gives_way_to_what_the_user_sets() {
        for (variables, expected) in [
            (
                "",
                "PLAINTEXT://:9092 PLAINTEXT://localhost:9092 /var/lib/kafka/data",
            ),
            (
                "KAFKA_LOG_DIR=/d KAFKA_ADVERTISED_LISTENERS=PLAINTEXT://h:1",
                "PLAINTEXT://:9092 PLAINTEXT://h:1 /d",
            ),
            (
                "KAFKA_LOG_DIRS=/d HAYASE_LISTENERS=PLAINTEXT://:2",
                "PLAINTEXT://:2 /d",
            ),
            (
                "KAFKA_LOG_DIRS=/d KAFKA_CONTROLLER_QUORUM_VOTERS=1@a:3,2@b:3",
                "PLAINTEXT://:9092 /d",
            ),
            (
                "KAFKA_LOG_DIRS=/d KAFKA_PROCESS_ROLES=broker,controller \
                 KAFKA_ADVERTISED_LISTENERS=PLAINTEXT://h:4",
                "PLAINTEXT://:4 PLAINTEXT://h:4 /d",
            ),
        ] {
            assert_eq!(outcome(variables), expected, "{variables}");
        }
    }
}
