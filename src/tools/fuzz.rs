//! Fuzzes the positions, sizes and durations that people type into the console and the command line.

use super::values::{explain_setting, format_time, parse_position, parse_setting, parse_time};
use crate::client::Position;
use crate::fuzz_input::Target;

/// The last moment whose year has four digits.
const END_OF_9999_MS: i64 = 253_402_300_799_999;

/// A setting as `NAME=VALUE`, or else a position.
pub const VALUES: Target = Target {
    run: |input| {
        let text = String::from_utf8_lossy(input);
        match text.split_once('=') {
            Some((name, typed)) => parse_setting(name, typed).is_ok_and(|value| {
                explain_setting(name, &value);
                assert_eq!(parse_setting(name, &value).as_ref(), Ok(&value));
                true
            }),
            None => parse_position(&text).map(check_position).is_ok(),
        }
    },
    seeds: || {
        let seeds = [
            "start",
            "1200",
            "@1769860800000",
            "2026-01-31",
            "2026-01-31T21:00:30.5+09:00",
            "2 hours ago",
            "retention.ms=1h 30m",
            "retention.bytes=forever",
            "log.retention.hours=2w",
            "producer_byte_rate=1.5 MiB/s",
        ];
        seeds.map(Vec::from).into()
    },
    max_heap_bytes: 1 << 20,
};

/// A negative offset or time would mean something else to a broker.
fn check_position(position: Position) {
    if let Position::Offset(number) | Position::Time(number) = position {
        assert!(number >= 0);
    }
    if let Position::Time(time_ms @ ..=END_OF_9999_MS) = position {
        assert_eq!(parse_time(&format_time(time_ms)), Ok(time_ms));
    }
}
