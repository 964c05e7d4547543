//! Kafka's keys that have no meaning here. They are accepted, stored and described, except for the
//! values that `unsupported` refuses.

use std::sync::LazyLock;

use super::setting::{Setting, ValueType};

/// The keys of Kafka 4.4, and those of earlier releases that linger in files. A line has the kind of
/// resource, the key, its type and its default (`-` for none). Then may follow `dynamic`, `internal` for
/// a key that Kafka describes only once it is set, and `topic=KEY` for a broker key that a topic overrides.
const KEYS: &str = include_str!("no_effect.txt");
const DOC: &str = "This setting of Kafka's has no effect in Hayase.";

#[derive(Default)]
pub(super) struct Rows {
    /// With those of topics.
    pub broker: Vec<Setting>,
    pub group: Vec<Setting>,
}

pub(super) static ROWS: LazyLock<Rows> = LazyLock::new(|| {
    let mut rows = Rows::default();
    for line in KEYS.lines() {
        let [resource, name, kind, default, marks @ ..] = &Vec::from_iter(line.split(' '))[..]
        else {
            unreachable!("{line}");
        };
        let mut setting = Setting::unset(name, value_type(kind)).doc(DOC);
        setting.key.default = (*default != "-").then(|| default.trim_matches('"'));
        setting.has_effect = false;
        setting.is_dynamic = marks.contains(&"dynamic");
        setting.is_internal = marks.contains(&"internal");
        setting.topic_key = marks.iter().find_map(|it| it.strip_prefix("topic="));
        if *resource == "topic" {
            (setting.key.name, setting.topic_key) = ("", Some(*name));
        }
        match *resource {
            "group" => rows.group.push(setting),
            _ => rows.broker.push(setting),
        }
    }
    rows
});

fn value_type(name: &str) -> ValueType {
    match name {
        "boolean" => ValueType::Bool,
        "short" => ValueType::Short(i16::MIN.into()),
        "int" => ValueType::Int(i32::MIN.into()),
        "long" => ValueType::Long(i64::MIN),
        "double" => ValueType::Ratio,
        "list" => ValueType::List,
        "class" => ValueType::Class,
        "password" => ValueType::Password,
        _ => ValueType::Text,
    }
}
