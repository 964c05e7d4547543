//! Tests of the table and of reading settings.

mod manual;
mod security;
mod start_up;

use super::setting::ValueType;
use super::*;

#[test]
fn every_value_that_a_row_allows_fits_its_field() {
    for key in rows::all().flat_map(|setting| setting.keys()) {
        let values: Vec<String> = match key.kind {
            ValueType::Short(least) => vec![least.to_string(), i16::MAX.to_string()],
            ValueType::Int(least) => vec![least.to_string(), i32::MAX.to_string()],
            ValueType::Long(least) => vec![least.to_string(), i64::MAX.to_string()],
            ValueType::OneOf(words) | ValueType::ListOf(words) => {
                words.iter().map(|&w| w.into()).collect()
            }
            ValueType::IntWithin(least, most) => vec![least.to_string(), most.to_string()],
            ValueType::Addresses => vec!["a:1,[::1]:2".into()],
            ValueType::Voters => vec!["1@a:1,2@[::1]:2".into()],
            ValueType::Replicas => vec!["*".into(), "0:1".into()],
            ValueType::NodeIds => vec![String::new(), "0, 2147483647".into()],
            ValueType::Bool => vec!["TRUE".into(), "false".into()],
            ValueType::Ratio | ValueType::Rate => vec!["1e-300".into(), "1".into()],
            ValueType::Text
            | ValueType::Class
            | ValueType::Password
            | ValueType::Directory
            | ValueType::Directories
            | ValueType::List
            | ValueType::Endpoints => {
                vec!["A://b:1".into()]
            }
        };
        for value in values {
            let start_up = &[(key.name.to_owned(), key.kind.check(&value).unwrap())].into();
            let layers = Layers {
                start_up,
                ..Layers::NONE
            };
            // These panic if a field cannot hold its value.
            let _ = (
                BrokerConfig::resolve(&layers),
                TopicConfig::resolve(&layers),
            );
        }
        if let Some(default) = key.default {
            assert_eq!(
                key.kind.check(default).as_deref(),
                Ok(default),
                "{}",
                key.name
            );
        }
    }
}

#[test]
fn each_key_has_one_row() {
    let topic_keys = rows::of_topics().map(|(name, _)| name);
    let group_keys = group::all().map(|setting| setting.key.name);
    let lists: [Vec<_>; 3] = [
        rows::key_names().collect(),
        topic_keys.collect(),
        group_keys.collect(),
    ];
    for mut names in lists {
        names.sort_unstable();
        assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
    }
}

#[test]
fn a_stored_value_that_is_no_longer_allowed_is_ignored() {
    let topic = &[("segment.ms".to_owned(), "soon".to_owned())].into();
    let cluster = &[("log.roll.ms".to_owned(), "5".to_owned())].into();
    assert_eq!(
        TopicConfig::resolve(&Layers {
            topic,
            cluster,
            ..Layers::NONE
        })
        .segment_ms,
        5
    );
}

#[test]
fn an_unreadable_policy_or_retention_keeps_everything() {
    let given = |keys: [&str; 3], values: [&str; 3]| {
        Overrides::from_iter(
            keys.map(str::to_owned)
                .into_iter()
                .zip(values.map(str::to_owned)),
        )
    };
    let later = ["delete,archive", "-2", "1TB"];
    let topic_keys = ["cleanup.policy", "retention.ms", "retention.bytes"];
    for time_key in [
        "log.retention.ms",
        "log.retention.minutes",
        "log.retention.hours",
    ] {
        let keys = ["log.cleanup.policy", time_key, "log.retention.bytes"];
        let inherited = Layers {
            start_up: &given(keys, ["compact,delete", "5", "5"]),
            ..Layers::NONE
        };
        let (topic, stored) = (&given(topic_keys, later), &given(keys, later));
        for layers in [
            Layers { topic, ..inherited },
            Layers {
                broker: stored,
                ..inherited
            },
            Layers {
                cluster: stored,
                ..inherited
            },
        ] {
            let config = TopicConfig::resolve(&layers);
            assert!(!config.cleanup_policy.delete && !config.cleanup_policy.compact);
            assert_eq!((config.retention_ms, config.retention_bytes), (-1, -1));
            let described = layers.describe_topic();
            let policy = described.iter().find(|it| it.name == "cleanup.policy");
            assert_eq!(policy.unwrap().value.as_deref(), Some(""));

            let topic = &given(topic_keys, ["delete", "7", "8"]);
            let config = TopicConfig::resolve(&Layers { topic, ..layers });
            assert!(config.cleanup_policy.delete, "a stronger place still wins");
            assert_eq!((config.retention_ms, config.retention_bytes), (7, 8));
        }
    }
}

#[test]
fn other_unreadable_settings_that_guard_records_take_their_safest_value() {
    let keys = [
        "delete.retention.ms",
        "min.compaction.lag.ms",
        "flush.messages",
        "min.insync.replicas",
    ];
    let topic = &keys.map(|key| (key.to_owned(), "later".to_owned())).into();
    let cluster = &[("log.flush.interval.messages".to_owned(), "9".to_owned())].into();
    let config = TopicConfig::resolve(&Layers {
        topic,
        cluster,
        ..Layers::NONE
    });
    assert_eq!(config.delete_retention_ms, i64::MAX);
    assert_eq!(config.min_compaction_lag_ms, i64::MAX);
    assert_eq!(config.flush_messages, 1);
    assert_eq!(config.min_insync_replicas, i32::MAX as u32);
}
