//! The settings that one group can have of its own.

use super::layers::{Layers, Overrides};
use super::no_effect;
use super::setting::Setting;
use super::setting::ValueType::Int;

const SESSION_TIMEOUT: &str = "consumer.session.timeout.ms";
const HEARTBEAT_INTERVAL: &str = "consumer.heartbeat.interval.ms";
const ASSIGNMENT_INTERVAL: &str = "consumer.assignment.interval.ms";

/// Each falls back to the broker key that has `group.` in front.
pub(super) const ROWS: &[Setting] = &[
    Setting::unset(ASSIGNMENT_INTERVAL, Int(0))
        .doc("The shortest time between two runs of the assignor."),
    Setting::unset(HEARTBEAT_INTERVAL, Int(1))
        .doc("How often members are told to send heartbeats."),
    Setting::unset(SESSION_TIMEOUT, Int(1))
        .doc("How long a member may be silent before it is put out."),
];

const LEAST: &str = "The least that a group can set for itself.";
const MOST: &str = "The most that a group can set for itself.";

/// The broker's least and most for each of [`ROWS`], in the same order.
pub(super) const BOUNDS: &[Setting] = &[
    Setting::new("group.consumer.min.assignment.interval.ms", Int(0), "0").doc(LEAST),
    Setting::new("group.consumer.max.assignment.interval.ms", Int(0), "15000").doc(MOST),
    Setting::new("group.consumer.min.heartbeat.interval.ms", Int(1), "5000").doc(LEAST),
    Setting::new("group.consumer.max.heartbeat.interval.ms", Int(1), "15000").doc(MOST),
    Setting::new("group.consumer.min.session.timeout.ms", Int(1), "45000").doc(LEAST),
    Setting::new("group.consumer.max.session.timeout.ms", Int(1), "60000").doc(MOST),
];

pub(super) fn all() -> impl Iterator<Item = &'static Setting> + Clone {
    ROWS.iter().chain(&no_effect::ROWS.group)
}

/// The times that a consumer group has set for itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct GroupConfig {
    pub session_timeout_ms: Option<i32>,
    pub heartbeat_interval_ms: Option<i32>,
    pub assignment_interval_ms: Option<i32>,
}

impl GroupConfig {
    pub fn new(overrides: &Overrides) -> Self {
        let number = |key| overrides.get(key)?.parse().ok();
        Self {
            session_timeout_ms: number(SESSION_TIMEOUT),
            heartbeat_interval_ms: number(HEARTBEAT_INTERVAL),
            assignment_interval_ms: number(ASSIGNMENT_INTERVAL),
        }
    }
}

/// Checks a group's values against the broker's bounds. `in_effect` gives a key's value for the group.
pub(super) fn check(
    overrides: &Overrides,
    broker: &Layers<'_>,
    in_effect: impl Fn(&str) -> Option<i64>,
) -> Result<(), String> {
    for (row, bounds) in ROWS.iter().zip(BOUNDS.as_chunks::<2>().0) {
        let name = row.key.name;
        let [least, most] = bounds.map(|bound| broker.value(&bound).parse::<i64>().ok());
        if overrides.contains_key(name) && !(least..=most).contains(&in_effect(name)) {
            let [least, most] = bounds.map(|it| format!("{} ({})", it.key.name, broker.value(&it)));
            return Err(format!("{name} must be from {least} to {most}"));
        }
    }
    match in_effect(HEARTBEAT_INTERVAL) < in_effect(SESSION_TIMEOUT) {
        true => Ok(()),
        false => Err(format!(
            "{HEARTBEAT_INTERVAL} must be below {SESSION_TIMEOUT}"
        )),
    }
}
