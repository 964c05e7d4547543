//! The settings in effect for one share group.

use std::sync::LazyLock;

use regex::Regex;

use super::layers::Overrides;
use super::table::BrokerConfig;

pub(super) const OFFSET_RESET: &str = "share.auto.offset.reset";
pub(super) const DEAD_LETTER_TOPIC: &str = "errors.deadletterqueue.topic.name";

/// Where a share group starts in a partition that it has not read yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShareOffsetReset {
    Earliest,
    Latest,
    ByDuration { ago_ms: i64 },
}

impl ShareOffsetReset {
    pub(super) fn parse(text: &str) -> Option<Self> {
        // As much of ISO 8601 as Java's `Duration` takes, without signs.
        static DURATION: LazyLock<Regex> = LazyLock::new(|| {
            let pattern = r"(?-u)^P(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+(?:\.\d*)?)S)?)?$";
            Regex::new(pattern).expect("the pattern is valid")
        });
        let duration = match text {
            "earliest" => return Some(Self::Earliest),
            "latest" => return Some(Self::Latest),
            text => text.strip_prefix("by_duration:")?.to_ascii_uppercase(),
        };
        let parts = (DURATION.captures(&duration)).filter(|_| !duration.ends_with(['P', 'T']))?;
        let units = parts.iter().skip(1).zip([86_400e3, 3_600e3, 60e3, 1e3]);
        let ms = units.filter_map(|(part, unit)| Some(part?.as_str().parse::<f64>().ok()? * unit));
        let ago_ms = ms.sum::<f64>() as i64;
        Some(Self::ByDuration { ago_ms })
    }
}

/// A share group's own settings, and the broker's where it has none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShareConfig {
    pub session_timeout_ms: i32,
    pub heartbeat_interval_ms: i32,
    pub assignment_interval_ms: i32,
    pub lock_duration_ms: i32,
    pub delivery_limit: i16,
    pub max_record_locks: i32,
    pub offset_reset: ShareOffsetReset,
    pub read_committed: bool,
    pub allows_renewal: bool,
    pub dead_letter_topic: Option<String>,
    /// Whether a dead letter has the record's key and value.
    pub copies_dead_records: bool,
}

impl ShareConfig {
    pub fn new(own: &Overrides, broker: &BrokerConfig) -> Self {
        let text = |key: &str| own.get(key).map_or("", String::as_str);
        let number = |key: &str, of_broker: i32| text(key).parse().unwrap_or(of_broker);
        let limit = number(
            "share.delivery.count.limit",
            broker.group_share_delivery_limit,
        );
        Self {
            session_timeout_ms: number(
                "share.session.timeout.ms",
                broker.group_share_session_timeout_ms,
            ),
            heartbeat_interval_ms: number(
                "share.heartbeat.interval.ms",
                broker.group_share_heartbeat_interval_ms,
            ),
            assignment_interval_ms: number(
                "share.assignment.interval.ms",
                broker.group_share_assignment_interval_ms,
            ),
            lock_duration_ms: number(
                "share.record.lock.duration.ms",
                broker.group_share_lock_duration_ms,
            ),
            delivery_limit: i16::try_from(limit).unwrap_or(i16::MAX),
            max_record_locks: number(
                "share.partition.max.record.locks",
                broker.group_share_max_record_locks,
            ),
            offset_reset: ShareOffsetReset::parse(text(OFFSET_RESET))
                .unwrap_or(ShareOffsetReset::Latest),
            read_committed: text("share.isolation.level") == "read_committed",
            allows_renewal: text("share.renew.acknowledge.enable") != "false",
            dead_letter_topic: own
                .get(DEAD_LETTER_TOPIC)
                .filter(|it| !it.is_empty())
                .cloned(),
            copies_dead_records: text("errors.deadletterqueue.copy.record.enable") == "true",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_java_reads_them() {
        for (text, ago_ms) in [
            ("P2D", 172_800_000),
            ("pt1h30m", 5_400_000),
            ("PT0.25S", 250),
        ] {
            let parsed = ShareOffsetReset::parse(&format!("by_duration:{text}"));
            assert_eq!(parsed, Some(ShareOffsetReset::ByDuration { ago_ms }));
        }
        for text in ["", "P", "PT", "P1DT", "P1M", "-PT1S", "1h"] {
            assert_eq!(
                ShareOffsetReset::parse(&format!("by_duration:{text}")),
                None,
                "{text}"
            );
        }
    }
}
