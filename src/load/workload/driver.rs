//! Driver files of the OpenMessaging Benchmark, which hold Kafka's client and topic properties.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::Workload;
use super::values::Text;
use crate::client::is_a_name;
use crate::config::read_properties;
use crate::load::Error;

/// A property of Java's clients, our setting for it, that setting's unit, and Java's default.
const PRODUCER: [[&str; 4]; 7] = [
    ["acks", "acks", "", "all"],
    ["batch.size", "batch-size", "", "16384"],
    ["compression.type", "codec", "", "none"],
    ["enable.idempotence", "idempotent", "", "true"],
    ["linger.ms", "linger", "ms", "5"],
    [
        "max.in.flight.requests.per.connection",
        "in-flight",
        "",
        "5",
    ],
    ["max.request.size", "request-size", "", "1048576"],
];
const CONSUMER: [[&str; 4]; 2] = [
    ["group.protocol", "group-protocol", "", "classic"],
    ["max.partition.fetch.bytes", "fetch-size", "", "1048576"],
];

type Properties = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    name: Option<String>,
    driver_class: String,
    replication_factor: Text<u8>,
    topic_config: Option<String>,
    common_config: Option<String>,
    producer_config: Option<String>,
    consumer_config: Option<String>,
    #[serde(flatten)]
    others: BTreeMap<String, serde::de::IgnoredAny>,
}

pub struct DriverFile {
    pub name: Option<String>,
    /// For the connection.
    pub common: Properties,
    settings: Vec<(String, String)>,
    unused: Vec<String>,
}

impl DriverFile {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let bytes = std::fs::read(path).map_err(|cause| cause.to_string());
        (bytes.and_then(|bytes| Self::parse(&bytes)))
            .map_err(|fault| Error(format!("the driver file {}: {fault}", path.display())))
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let file: File = serde_norway::from_str(&text).map_err(|error| error.to_string())?;
        let class = file.driver_class.to_lowercase();
        if !["kafka", "redpanda"]
            .iter()
            .any(|name| class.contains(name))
        {
            return Err(format!("{} is no driver for Kafka", file.driver_class));
        }
        let properties = |name: &str, text: Option<String>| {
            let all = read_properties(text.unwrap_or_default().as_bytes());
            let all = all.map_err(|error| format!("{name}: {error}"))?;
            Ok::<_, String>(Properties::from_iter(
                all.into_iter().map(|it| (it.key, it.value)),
            ))
        };
        let mut common = properties("commonConfig", file.common_config)?;
        let mut settings = vec![(
            "replication-factor".to_owned(),
            file.replication_factor.0.to_string(),
        )];
        for (key, value) in properties("topicConfig", file.topic_config)? {
            settings.push((format!("topic-config.{key}"), value.trim().to_owned()));
        }
        let mut unused = Vec::from_iter(file.others.into_keys());
        for (mut own, known) in [
            (
                properties("producerConfig", file.producer_config)?,
                &PRODUCER[..],
            ),
            (
                properties("consumerConfig", file.consumer_config)?,
                &CONSUMER[..],
            ),
        ] {
            for [property, key, unit, default] in known {
                let shared = common.remove(*property);
                let value = own.remove(*property).or(shared);
                let value = value.as_deref().unwrap_or(default).trim().to_lowercase();
                settings.push(((*key).to_owned(), value + unit));
            }
            // Ignoring one of these would connect with less protection than the file asks for.
            let is_security = |key: &String| {
                ["security.", "ssl.", "sasl."]
                    .iter()
                    .any(|it| key.starts_with(it))
            };
            if let Some((key, _)) = own
                .iter()
                .find(|(key, it)| is_security(key) && common.get(*key) != Some(it))
            {
                return Err(format!(
                    "move {key} to commonConfig: all clients connect alike"
                ));
            }
            // A key that does not look like a property's name may be part of a secret.
            unused.extend(own.into_keys().filter(|key| is_a_name(key)));
        }
        Ok(Self {
            name: file.name,
            common,
            settings,
            unused,
        })
    }

    pub(super) fn apply_to(&self, workload: &mut Workload) -> Result<(), String> {
        for (key, value) in &self.settings {
            workload
                .set(key, value)
                .map_err(|fault| format!("the driver file: {fault}"))?;
        }
        if !self.unused.is_empty() {
            let keys = self.unused.join(", ");
            (workload.notes).push(format!(
                "these keys of the driver file have no effect here: {keys}"
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Overrides, Size};
    use super::*;

    const HEAD: &str = "driverClass: org.example.KafkaBenchmarkDriver\nreplicationFactor: '3'\n";

    #[test]
    fn properties_become_settings_and_javas_defaults_fill_the_rest() {
        let text = format!(
            "\u{feff}{HEAD}reset: true\ntopicConfig: |\n  min.insync.replicas=2\n\
             commonConfig: |\n  bootstrap.servers=b:1\n  acks=0\n  compression.type=lz4\n\
             producerConfig: |\n  acks = 1 \n  linger.ms=10\n  retries=3\nconsumerConfig:\n"
        );
        let driver = DriverFile::parse(text.replace('\n', "\r\n").as_bytes()).unwrap();
        let workload = Workload::load("bulk", Some(&driver), Overrides::default()).unwrap();
        let settings = serde_json::to_value(&workload).unwrap();
        assert_eq!(
            ["acks", "codec", "linger"].map(|key| &settings[key]),
            ["1", "lz4", "10ms"]
        );
        assert_eq!(
            (workload.batch_size, workload.replication_factor),
            (Size(16_384), 3)
        );
        assert_eq!(workload.topic_config["min.insync.replicas"], "2");
        assert_eq!(Vec::from_iter(driver.common.keys()), ["bootstrap.servers"]);
        assert!(workload.notes[0].ends_with("here: reset, retries"));
    }

    #[test]
    fn what_cannot_be_followed_is_refused() {
        for (text, words) in [
            (
                "driverClass: org.example.Nats\nreplicationFactor: 1\n".to_owned(),
                "no driver for Kafka",
            ),
            (
                format!("{HEAD}producerConfig: |\n  security.protocol=SSL\n"),
                "move security.protocol",
            ),
            ("topics: 1\n".to_owned(), "driverClass"),
        ] {
            let message = DriverFile::parse(text.as_bytes()).err().unwrap();
            assert!(message.contains(words), "{message}");
        }
    }
}
