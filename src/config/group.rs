//! The settings that one group can have of its own.

use super::layers::{Layers, Overrides};
use super::no_effect;
use super::setting::Setting;
use super::setting::ValueType::{Bool, Int, IntWithin, OneOf, Text};
use super::share::{DEAD_LETTER_TOPIC, OFFSET_RESET, ShareOffsetReset};

const SESSION_TIMEOUT: &str = "consumer.session.timeout.ms";
const HEARTBEAT_INTERVAL: &str = "consumer.heartbeat.interval.ms";
const ASSIGNMENT_INTERVAL: &str = "consumer.assignment.interval.ms";

/// One without a default falls back to the broker key that has `group.` in front.
#[rustfmt::skip]
pub(super) const ROWS: &[Setting] = &[
    Setting::unset(ASSIGNMENT_INTERVAL, Int(0))
        .doc("The shortest time between two runs of the assignor."),
    Setting::unset(HEARTBEAT_INTERVAL, Int(1))
        .doc("How often members are told to send heartbeats."),
    Setting::unset(SESSION_TIMEOUT, Int(1))
        .doc("How long a member may be silent before it is put out."),
    Setting::unset("share.assignment.interval.ms", Int(0))
        .doc("The shortest time between two runs of a share group's assignor."),
    Setting::unset("share.heartbeat.interval.ms", Int(1))
        .doc("How often its members are told to send heartbeats."),
    Setting::unset("share.session.timeout.ms", Int(1))
        .doc("How long one may be silent before it is put out."),
    Setting::unset("share.delivery.count.limit", Int(2))
        .doc("How often a record is delivered before it is given up."),
    Setting::unset("share.partition.max.record.locks", Int(100))
        .doc("How far deliveries may run ahead of a partition's oldest unfinished record."),
    Setting::unset("share.record.lock.duration.ms", Int(1000))
        .doc("How long a member holds a record before it is delivered again."),
    Setting::new(OFFSET_RESET, Text, "latest")
        .doc("Where to start in a new partition: `latest`, `earliest`, or a time ago such as `by_duration:PT2H`."),
    Setting::new("share.isolation.level", OneOf(&["read_uncommitted", "read_committed"]), "read_uncommitted")
        .doc("Whether the records of open and aborted transactions are delivered."),
    Setting::new("share.renew.acknowledge.enable", Bool, "true")
        .doc("Whether a member may extend its locks."),
    Setting::new(DEAD_LETTER_TOPIC, Text, "")
        .doc("The topic that is told of each record that is rejected or given up."),
    Setting::new("errors.deadletterqueue.copy.record.enable", Bool, "false")
        .doc("Whether it also gets the record's key and value."),
];

const LEAST: &str = "The least that a group can set for itself.";
const MOST: &str = "The most that a group can set for itself.";

/// The broker's least and most for the first of [`ROWS`], in the same order.
#[rustfmt::skip]
pub(super) const BOUNDS: &[Setting] = &[
    Setting::new("group.consumer.min.assignment.interval.ms", Int(0), "0").doc(LEAST),
    Setting::new("group.consumer.max.assignment.interval.ms", Int(0), "15000").doc(MOST),
    Setting::new("group.consumer.min.heartbeat.interval.ms", Int(1), "5000").doc(LEAST),
    Setting::new("group.consumer.max.heartbeat.interval.ms", Int(1), "15000").doc(MOST),
    Setting::new("group.consumer.min.session.timeout.ms", Int(1), "45000").doc(LEAST),
    Setting::new("group.consumer.max.session.timeout.ms", Int(1), "60000").doc(MOST),
    Setting::new("group.share.min.assignment.interval.ms", Int(0), "0").doc(LEAST),
    Setting::new("group.share.max.assignment.interval.ms", Int(0), "15000").doc(MOST),
    Setting::new("group.share.min.heartbeat.interval.ms", Int(1), "5000").doc(LEAST),
    Setting::new("group.share.max.heartbeat.interval.ms", Int(1), "15000").doc(MOST),
    Setting::new("group.share.min.session.timeout.ms", Int(1), "45000").doc(LEAST),
    Setting::new("group.share.max.session.timeout.ms", Int(1), "60000").doc(MOST),
    Setting::new("group.share.min.delivery.count.limit", IntWithin(2, 5), "2").doc(LEAST),
    Setting::new("group.share.max.delivery.count.limit", IntWithin(5, 25), "10").doc(MOST),
    Setting::new("group.share.min.partition.max.record.locks", IntWithin(100, 2000), "100").doc(LEAST),
    Setting::new("group.share.max.partition.max.record.locks", IntWithin(2000, 10_000), "4000").doc(MOST),
    Setting::new("group.share.min.record.lock.duration.ms", IntWithin(1000, 30_000), "15000").doc(LEAST),
    Setting::new("group.share.max.record.lock.duration.ms", IntWithin(30_000, 3_600_000), "60000").doc(MOST),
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
    for kind in ["consumer", "share"] {
        let [interval, timeout] =
            ["heartbeat.interval.ms", "session.timeout.ms"].map(|it| format!("{kind}.{it}"));
        let is_set = overrides.contains_key(&interval) || overrides.contains_key(&timeout);
        if is_set && in_effect(&interval) >= in_effect(&timeout) {
            return Err(format!("{interval} must be below {timeout}"));
        }
    }
    if (overrides.get(OFFSET_RESET)).is_some_and(|it| ShareOffsetReset::parse(it).is_none()) {
        return Err(format!(
            "{OFFSET_RESET} must be earliest, latest, or of the form by_duration:PnDTnHnMn.nS"
        ));
    }
    match overrides.get(DEAD_LETTER_TOPIC) {
        Some(name) if name.starts_with("__") => {
            Err(format!("{DEAD_LETTER_TOPIC} must not start with __"))
        }
        _ => Ok(()),
    }
}
