//! The limits of a workload's settings, and the combinations that make no sense.

use super::{HOT_KEY_SHARE, Workload};
use crate::load::stamp::{MAX_PRODUCERS, STAMP_BYTES};

impl Workload {
    pub(super) fn check(&self) -> Result<(), String> {
        let ranges = [
            ("topics", self.topics as u64, 1, 1_000_000),
            ("partitions", self.partitions as u64, 1, 1_000_000),
            ("producers", self.producers as u64, 0, MAX_PRODUCERS),
            ("consumers", self.consumers as u64, 0, 100_000),
            ("fan-out", self.fan_out as u64, 1, 10_000),
            ("max-records", self.max_records as u64, 1, 1_000_000),
            ("record-locks", self.record_locks as u64, 0, 10_000),
            ("in-flight", self.in_flight as u64, 1, 10_000),
            (
                "record-size",
                self.record_size.min_bytes(),
                STAMP_BYTES as u64,
                u64::MAX,
            ),
            ("record-size", self.record_size.max_bytes(), 0, 64 << 20),
            ("keys", self.keys.0, 0, u32::MAX.into()),
            (
                "transaction-records",
                self.transaction_records.0,
                0,
                10_000_000,
            ),
            ("batch-size", self.batch_size.0, 0, 64 << 20),
            ("request-size", self.request_size.0, 1, 64 << 20),
            ("fetch-size", self.fetch_size.0, 1, 1 << 30),
            ("rate", self.rate.0, 0, 10_000_000_000),
            ("max-lag", self.max_lag.0, 1, u64::MAX),
        ];
        for (key, value, least, most) in ranges {
            if value < least {
                return Err(format!("{key} is {value}, but must be at least {least}"));
            }
            if value > most {
                return Err(format!("{key} is {value}, but must be at most {most}"));
            }
        }
        let streams = [
            self.topics,
            self.partitions,
            self.producers.max(1),
            self.fan_out,
        ];
        let (is_skewed, has_bursts) = (self.key_skew != 0.0, !self.burst_period.0.is_zero());
        let faults = [
            (
                !(0.0..=1.0).contains(&self.compressibility),
                "compressibility must be from 0 to 1",
            ),
            (
                is_skewed && !(HOT_KEY_SHARE..1.0).contains(&self.key_skew),
                "key-skew must be 0, or from 0.2 to below 1",
            ),
            (is_skewed && self.keys.0 == 0, "key-skew needs keys"),
            (
                !(0.0..=0.9).contains(&self.abort_share),
                "abort-share must be from 0 to 0.9",
            ),
            (
                self.has_transactions() && !self.is_idempotent(),
                "transactions need idempotent producers, with acks=all and at most 5 in flight",
            ),
            (
                self.is_queue() && (self.has_transactions() || self.only_reads()),
                "consume: share can be checked only with producers, and without transactions",
            ),
            (
                has_bursts && self.rate.0 == 0,
                "bursts need a fixed rate, which is their mean",
            ),
            (
                self.burst_length.0 > self.burst_period.0,
                "burst-length must be at most burst-period",
            ),
            (
                has_bursts
                    && [self.warmup, self.duration].iter().any(|it| {
                        !it.0
                            .as_nanos()
                            .is_multiple_of(self.burst_period.0.as_nanos())
                    }),
                "warmup and duration must be multiples of burst-period, so that whole bursts are measured",
            ),
            (self.duration.0.is_zero(), "duration must be more than 0"),
            (
                self.only_reads() && self.consumers == 0,
                "a run needs producers or consumers",
            ),
            (
                self.only_reads() && self.rate.0 + self.backlog.0 > 0,
                "a run without producers has no rate or backlog: add --rate 0 --backlog 0",
            ),
            (
                self.backlog.0 > 0 && self.consumers == 0,
                "a backlog needs consumers to read it",
            ),
            (
                (1..=self.backlog.0).contains(&self.max_bytes.0),
                "max-bytes must be more than the backlog",
            ),
            (
                streams.into_iter().fold(1, usize::saturating_mul) > 1 << 28,
                "topics × partitions × producers × fan-out must be at most 2^28 to be checked",
            ),
        ];
        let fault = faults.into_iter().find(|(found, _)| *found);
        fault.map_or(Ok(()), |(_, message)| Err(message.to_owned()))
    }
}
