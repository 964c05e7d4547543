//! Fuzzes a properties file, as a broker's settings, a topic's and a client's.

use std::collections::BTreeMap;

use super::{ConfigScope, Edit, Layers, Overrides, Sources, TopicConfig, ValueType};
use super::{load, read_properties, rows, unknown};
use crate::fuzz_input::Target;
use crate::protocol::crc::crc32c;
use crate::security::ClientSecurity;
use crate::security::sasl::Jaas;

const SECRET: &str = "hunter2";

pub const SETTINGS: Target = Target {
    run,
    seeds,
    max_heap_bytes: 8 << 20,
};

fn run(input: &[u8]) -> bool {
    let Ok(properties) = read_properties(input) else {
        return false;
    };
    let pairs: Vec<_> = (properties.into_iter().map(|it| (it.key, it.value))).collect();
    // A store's location names a file, which would be read, and so may a provider that has a class.
    let reads_files = |key: &str| {
        ["location", ".url", "login.config", ".overrides"]
            .iter()
            .any(|it| key.contains(it))
            || key.contains("providers") && key.ends_with("class")
    };
    if pairs.iter().any(|(key, _)| reads_files(key)) {
        return false;
    }
    pairs.iter().for_each(|(key, value)| as_login(key, value));
    let client = ClientSecurity::from_properties(&BTreeMap::from_iter(pairs.clone()));
    let mut is_accepted = client.as_ref().is_ok_and(|client| client.login.is_some());
    let mut shown = String::from_iter(client.err().map(|error| error.to_string()));
    // Searching for the intended key costs more than all the rest, and most mutations hit a key.
    let is_known = |key: &str| {
        unknown::is_setting(key) || rows::acted_on().any(|setting| setting.topic_key == Some(key))
    };
    if pairs.iter().all(|(key, _)| is_known(key)) || crc32c(input) < u32::MAX / 32 {
        for (key, value) in &pairs {
            is_accepted |= as_run_time_setting(key, value);
        }
        is_accepted |= as_broker(input, &mut shown);
    }
    let is_public = |(key, value): &(String, String)| {
        let is_secret = rows::find(key).is_some_and(|(_, key)| key.kind == ValueType::Password)
            || key.ends_with("sasl.jaas.config");
        // An error names the provider or the variable of a placeholder.
        let is_secret = is_secret && !value.contains("${");
        key.contains(SECRET) || value.contains(SECRET) && !is_secret
    };
    assert!(
        !shown.contains(SECRET) || pairs.iter().any(is_public),
        "{shown}"
    );
    is_accepted
}

/// Loads the broker's settings, and adds all that an operator or a client could be shown to
/// `shown`.
fn as_broker(input: &[u8], shown: &mut String) -> bool {
    let sources = Sources {
        file: Some(("file".into(), input.to_vec())),
        ..Sources::default()
    };
    let (config, warnings) = match load(sources) {
        Ok(loaded) => loaded,
        Err(error) => {
            shown.push_str(&error.to_string());
            return false;
        }
    };
    for (name, value) in &config.start_up {
        if let Some((_, key)) = rows::find(name) {
            assert_eq!(key.kind.check(value).as_ref(), Ok(value), "{name}");
        }
    }
    let layers = Layers {
        start_up: &config.start_up,
        ..Layers::NONE
    };
    shown.push_str(&format!("{warnings:?} {:?}", layers.describe_broker()));
    let _ = config.http_endpoint();
    true
}

/// Whether a topic or a broker takes it.
fn as_run_time_setting(key: &str, value: &str) -> bool {
    let mut is_accepted = false;
    for scope in [ConfigScope::Topic, ConfigScope::Broker] {
        let mut overrides = Overrides::new();
        for edit in [Edit::Set, Edit::Append, Edit::Subtract] {
            let (before, edit) = (overrides.clone(), edit(value.to_owned()));
            if (scope.edit(&mut overrides, key, &edit, &Layers::NONE)).is_err() {
                assert_eq!(overrides, before);
                break;
            }
            is_accepted = true;
            // What is described can be set again, and then stays as it is.
            let (kept, same) = (overrides.clone(), Edit::Set(overrides[key].clone()));
            (scope.edit(&mut overrides, key, &same, &Layers::NONE)).unwrap();
            assert_eq!(overrides, kept);
            TopicConfig::resolve(&Layers {
                topic: &overrides,
                cluster: &overrides,
                ..Layers::NONE
            });
        }
    }
    is_accepted
}

/// Any name and password can be written in a JAAS line.
fn as_login(user: &str, password: &str) {
    let _ = Jaas::parse(password);
    let quoted = |text: &str| {
        let text = text.replace('\\', "\\\\").replace('"', "\\\"");
        text.replace('\n', "\\n").replace('\r', "\\r")
    };
    let (name, secret) = (quoted(user), quoted(password));
    let line = format!("ScramLoginModule required username=\"{name}\" password=\"{secret}\";");
    match Jaas::parse(&line).map(|jaas| jaas.login.unwrap()) {
        Ok((name, secret)) => assert_eq!((&*name, secret.expose()), (user, password)),
        Err(_) => assert!(user.is_empty() || password.is_empty() || line.contains('\0')),
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let keys = rows::acted_on().flat_map(|setting| setting.keys());
    // Without an authorizer or a SASL listener, these defaults are refused.
    let refused = ["allow.everyone.if.no.acl.found", "sasl.enabled.mechanisms"];
    let keys = keys.filter(|key| !refused.contains(&key.name));
    let defaults = keys.filter_map(|key| Some(format!("{}={}\n", key.name, key.default?)));
    let topics = rows::acted_on().filter_map(|setting| {
        let value = Layers::NONE.value(setting);
        Some(format!("{} : {value}\n", setting.topic_key?))
    });
    let jaas = "org.apache.kafka.common.security.plain.PlainLoginModule required \\\n  \
                username=\"node\" password='hunter2' user_node=\"hunter2\";";
    let written = [
        "# one\n! two\nnode.id 2\nbroker.rack=\\u00e9\r\nhttp.address=[::1]:9404\n".to_owned(),
        "controller.quorum.voters=1@a:9093,2@[::1]:9093\ncontroller.listener.names=C\n\
         listeners=A://:9092,C://a:9093\nadvertised.listeners=A://a:1\n\
         listener.security.protocol.map=A:PLAINTEXT,C:PLAINTEXT\n"
            .to_owned(),
        "leader.replication.throttled.replicas=0:1,2:3\nlog.cleanup.policy=compact,delete\n"
            .to_owned(),
        format!("security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\nsasl.jaas.config={jaas}"),
        format!(
            "listeners=SASL_PLAINTEXT://127.0.0.1:9092\nsasl.enabled.mechanisms=PLAIN\n\
             listener.name.sasl_plaintext.plain.sasl.jaas.config={jaas}\n\
             super.users=User:node;User:b\nbootstrap.user=first:hunter2\n"
        ),
    ];
    let all = defaults.chain(topics).chain(written);
    all.map(String::into_bytes).collect()
}
