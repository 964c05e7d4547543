//! What the settings of a tiered topic mean together.

use super::table::TopicConfig;

/// Given to CreateTopics like a config, it names the folder of the remote store to restore from.
pub const RESTORE_FROM_KEY: &str = "hayase.restore.from";
const AS_WHOLE_LOG: i64 = -2;
const AS_LOCAL_RETENTION: i64 = -1;

/// An age and a size. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    pub ms: Option<i64>,
    pub bytes: Option<i64>,
}

impl Retention {
    /// These limits, with `ms` and `bytes` in their place unless they have the value `inherit`.
    fn overridden(self, ms: i64, bytes: i64, inherit: i64) -> Self {
        let pick = |own: i64, inherited| {
            if own == inherit {
                inherited
            } else {
                limit(own)
            }
        };
        Self {
            ms: pick(ms, self.ms),
            bytes: pick(bytes, self.bytes),
        }
    }
}

fn limit(value: i64) -> Option<i64> {
    (value >= 0).then_some(value)
}

impl TopicConfig {
    /// For the whole log, local and remote.
    pub fn retention(&self) -> Retention {
        let deletes = |_: &i64| self.cleanup_policy.delete;
        Retention {
            ms: limit(self.retention_ms).filter(deletes),
            bytes: limit(self.retention_bytes).filter(deletes),
        }
    }

    /// For the local copies of uploaded segments.
    pub fn local_retention(&self) -> Retention {
        let (ms, bytes) = (self.local_retention_ms, self.local_retention_bytes);
        self.retention().overridden(ms, bytes, AS_WHOLE_LOG)
    }

    /// A closed segment is uploaded once it has passed either limit.
    pub fn copy_lag(&self) -> Retention {
        let (ms, bytes) = (self.remote_copy_lag_ms, self.remote_copy_lag_bytes);
        (self.local_retention()).overridden(ms, bytes, AS_LOCAL_RETENTION)
    }

    pub(super) fn tiering_problem(&self) -> Option<String> {
        if !self.is_tiered {
            return None;
        }
        if self.cleanup_policy.compact {
            return Some("remote.storage.enable is not for compacted topics".into());
        }
        let limits = [self.retention(), self.local_retention(), self.copy_lag()];
        let units = [
            ("ms", limits.map(|it| it.ms)),
            ("bytes", limits.map(|it| it.bytes)),
        ];
        units.into_iter().find_map(|(unit, limits)| {
            let [whole, local, lag] = limits.map(|it| it.unwrap_or(i64::MAX));
            if local > whole {
                Some(format!("local.retention.{unit} is above retention.{unit}"))
            } else if lag > local {
                Some(format!("remote.copy.lag.{unit} is above local.retention.{unit}"))
            } else {
                (self.remote_copy_disable && local != whole).then(|| {
                    format!("with remote.log.copy.disable, local.retention.{unit} must be -2 or retention.{unit}")
                })
            }
        })
    }
}
