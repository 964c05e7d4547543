//! Values as people type and read them: sizes, durations, times, positions and settings.
//!
//! Each error is a sentence for whoever typed the value.

use std::time::Duration;

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, SecondsFormat};

use crate::client::Position;
use crate::runtime::now_ms;

const TIME_FORMS: &str = "a date (2026-01-31), a time (2026-01-31T12:00Z, or with +09:00; UTC \
                          without either), @MILLISECONDS or an age (15m)";
const BINARY_UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const DAY_MS: u64 = 86_400_000;
const TIME_UNITS: [(&str, u64); 5] = [
    ("d", DAY_MS),
    ("h", 3_600_000),
    ("m", 60_000),
    ("s", 1000),
    ("ms", 1),
];

/// `NAME=VALUE`. Spaces around the value are kept.
pub fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((name, value)) if !name.trim().is_empty() => {
            Ok((name.trim().to_owned(), value.to_owned()))
        }
        _ => Err("expected NAME=VALUE"),
    }
}

/// Bytes, from such as `512`, `10GiB` or `1.5 MB`. `K`, `M`, `G` and `T` alone are binary.
pub fn parse_size(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit: u64 = match text[digits.len()..].to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "k" | "kib" => 1 << 10,
        "m" | "mib" => 1 << 20,
        "g" | "gib" => 1 << 30,
        "t" | "tib" => 1 << 40,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "tb" => 1_000_000_000_000,
        _ => return None,
    };
    let number: f64 = digits.trim().parse().ok()?;
    let bytes = number * unit as f64;
    let whole = unit > 1 || number.fract() == 0.0;
    (whole && (0.0..1e18).contains(&bytes)).then_some(bytes as u64)
}

/// Milliseconds after the Unix epoch, from a date, a time, `@MILLISECONDS` or an age such as `15m`
/// or `2 hours ago`. A date alone, and a time without an offset, are in UTC.
pub fn parse_time(text: &str) -> Result<i64, String> {
    let text = text.trim();
    let ago = || {
        let age_ms = count_time(text.strip_suffix(" ago").unwrap_or(text), 1, "").ok()?;
        Some(now_ms().saturating_sub(age_ms.try_into().unwrap_or(i64::MAX)))
    };
    let time_ms = (text.strip_prefix('@').and_then(parse_offset))
        .or_else(|| calendar_time_ms(text))
        .or_else(ago);
    (time_ms.map(|time_ms| time_ms.max(0))).ok_or_else(|| why_no_time(text, ""))
}

/// `other_forms` are those that would have been taken besides a time.
fn why_no_time(text: &str, other_forms: &str) -> String {
    (refuse_capital_m(text.strip_suffix(" ago").unwrap_or(text)).err())
        .unwrap_or_else(|| format!("expected {other_forms}{TIME_FORMS}"))
}

/// The library reads `M` as months, which nobody who means minutes would notice.
fn refuse_capital_m(text: &str) -> Result<(), String> {
    match text.contains('M') && humantime::parse_duration(text).is_ok() {
        true => Err("M is ambiguous; write m for minutes, or months".to_owned()),
        false => Ok(()),
    }
}

/// A length of time, such as `500ms` or `2m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    refuse_capital_m(text)?;
    humantime::parse_duration(text).map_err(|_| "expected a time such as 500ms, 10s or 2m".into())
}

fn calendar_time_ms(text: &str) -> Option<i64> {
    // `%Y` would also take the 01 of 01-02-26 for a year.
    text.get(..4)?.parse::<u16>().ok()?;
    let (date, rest) = NaiveDate::parse_and_remainder(text, "%Y-%m-%d").ok()?;
    let utc_ms = |time: NaiveDateTime| time.and_utc().timestamp_millis();
    if rest.is_empty() {
        return Some(utc_ms(date.into()));
    }
    let rest = rest.strip_prefix(['T', 't', ' '])?;
    let (time, zone) = (["%H:%M:%S%.f", "%H:%M"].iter())
        .find_map(|format| NaiveTime::parse_and_remainder(rest, format).ok())?;
    let local = date.and_time(time);
    match zone.trim_start() {
        "" | "UTC" => Some(utc_ms(local)),
        zone => DateTime::parse_from_str(&format!("{local} {zone}"), "%Y-%m-%d %H:%M:%S%.f %#z")
            .ok()
            .map(|time| time.timestamp_millis()),
    }
}

fn parse_offset(digits: &str) -> Option<i64> {
    // `parse` takes a sign, but +5 would be meant as a step from somewhere.
    let is_digits = digits.bytes().all(|byte| byte.is_ascii_digit());
    digits.parse().ok().filter(|_| is_digits)
}

/// `start`, `end`, an offset, or what [`parse_time`] takes.
pub fn parse_position(text: &str) -> Result<Position, String> {
    match text.trim() {
        "start" | "beginning" | "earliest" => Ok(Position::Start),
        "end" | "latest" => Ok(Position::End),
        text => (parse_offset(text).map(Position::Offset))
            .or_else(|| parse_time(text).ok().map(Position::Time))
            .ok_or_else(|| why_no_time(text, "start, end, an offset, ")),
    }
}

#[derive(Clone, Copy)]
enum Unit {
    Bytes,
    /// With its length in milliseconds.
    Time(u64, &'static str),
}

/// Kafka's names for settings and quotas say what they count.
fn unit_of(name: &str) -> Option<Unit> {
    let is_bytes = name
        .split(['.', '_'])
        .any(|it| it == "bytes" || it == "byte")
        || name.ends_with(".throttled.rate")
        || name.ends_with(".buffer.size");
    match name.rsplit('.').next()? {
        "ms" => Some(Unit::Time(1, "milliseconds")),
        "seconds" | "secs" => Some(Unit::Time(1000, "seconds")),
        "minutes" => Some(Unit::Time(60_000, "minutes")),
        "hours" => Some(Unit::Time(3_600_000, "hours")),
        _ => is_bytes.then_some(Unit::Bytes),
    }
}

/// The value that a broker takes for the setting or quota `name`: `retention.ms=1d` gives
/// `86400000`, and `segment.bytes=1GiB` gives `1073741824`. A retention also takes `forever` or
/// `unlimited`. Plain numbers, placeholders and settings without a unit are left as they are.
pub fn parse_setting(name: &str, typed: &str) -> Result<String, String> {
    let text = typed.trim();
    let Some(unit) = unit_of(name) else {
        return Ok(typed.to_owned());
    };
    if is_retention(name) && ["forever", "unlimited"].contains(&text) {
        return Ok("-1".to_owned());
    }
    if text.parse::<i128>().is_ok() || !text.starts_with(|it: char| it.is_ascii_digit()) {
        return Ok(typed.to_owned());
    }
    let number = match unit {
        Unit::Bytes => parse_size(text.strip_suffix("/s").unwrap_or(text))
            .map(u128::from)
            .ok_or("expected a size, such as 1048576, 512KiB or 10GB".to_owned()),
        Unit::Time(unit_ms, unit_name) => count_time(text, unit_ms, unit_name),
    };
    (number.map(|number| number.to_string())).map_err(|why| format!("{name}={text}: {why}"))
}

fn count_time(text: &str, unit_ms: u64, unit_name: &str) -> Result<u128, String> {
    refuse_capital_m(text)?;
    let time = humantime::parse_duration(text)
        .map_err(|_| format!("expected {unit_name}, or a duration such as 90s, 12h or 7d"))?;
    let unit_ns = Duration::from_millis(unit_ms).as_nanos();
    match time.as_nanos() % unit_ns {
        0 => Ok(time.as_nanos() / unit_ns),
        _ => Err(format!("that is not a whole number of {unit_name}")),
    }
}

/// Whether -1 turns the setting's limit off.
fn is_retention(name: &str) -> bool {
    let name = name.strip_prefix("log.").unwrap_or(name);
    name.starts_with("retention.")
}

/// A setting's number in a larger unit, to show beside it: `7d` for `retention.ms=604800000`.
/// `None` if that would add nothing.
pub fn explain_setting(name: &str, value: &str) -> Option<String> {
    let (unit, number) = (unit_of(name)?, value.parse::<i64>().ok()?);
    if number == i64::MAX || number == -1 && is_retention(name) {
        return Some("unlimited".to_owned());
    }
    let number = u64::try_from(number).ok()?;
    match unit {
        Unit::Bytes => (number >= 1024).then(|| format_size(number)),
        Unit::Time(unit_ms, _) => {
            let time_ms = number.checked_mul(unit_ms)?;
            (time_ms >= 1000).then(|| format_duration(time_ms))
        }
    }
}

/// A setting's value, as in `604800000 (7d)`.
pub fn format_setting(name: &str, value: &str) -> String {
    explain_setting(name, value).map_or(value.to_owned(), |it| format!("{value} ({it})"))
}

/// As in `1 broker` and `2 brokers`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// As in `512 B`, `1 GiB` and `1.5 MiB`.
pub fn format_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() as usize / 10).min(BINARY_UNITS.len() - 1);
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {}", number.trim_end_matches(".0"), BINARY_UNITS[power])
}

/// The two largest units, as in `7d`, `2h 5m` and `250ms`.
pub fn format_duration(time_ms: u64) -> String {
    let mut units = TIME_UNITS.iter().skip_while(|(_, ms)| time_ms < *ms);
    let Some((large, large_ms)) = units.next() else {
        return "0s".to_owned();
    };
    let rest = units
        .next()
        .map(|(name, ms)| (time_ms % large_ms / ms, name));
    match rest {
        Some((count @ 1.., small)) => format!("{}{large} {count}{small}", time_ms / large_ms),
        _ => format!("{}{large}", time_ms / large_ms),
    }
}

/// As in `2026-01-31T12:00:00.000Z`, which [`parse_time`] reads back.
pub fn format_time(time_ms: i64) -> String {
    match DateTime::from_timestamp_millis(time_ms).filter(|_| time_ms >= 0) {
        Some(time) => time.to_rfc3339_opts(SecondsFormat::Millis, true),
        None => format!("@{time_ms}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOON_MS: i64 = 1_769_860_800_000;

    #[test]
    fn positions_in_every_form() {
        assert_eq!(parse_position("start"), Ok(Position::Start));
        assert_eq!(parse_position("end"), Ok(Position::End));
        assert_eq!(parse_position("0"), Ok(Position::Offset(0)));
        for (text, time_ms) in [
            ("@1500", 1500),
            ("1970-01-01T00:00:01.5Z", 1500),
            ("1000years", 0),
            ("2026-01-31", NOON_MS - 12 * 3_600_000),
            ("2026-01-31 12:00", NOON_MS),
            ("2026-01-31 12:00:00 UTC", NOON_MS),
            ("2026-01-31T21:00:00+09:00", NOON_MS),
            ("2026-01-31T21:00+09", NOON_MS),
            ("2026-01-31 06:30:00 -0530", NOON_MS),
            (&format_time(NOON_MS + 7), NOON_MS + 7),
        ] {
            assert_eq!(parse_position(text), Ok(Position::Time(time_ms)), "{text}");
        }
        let age_ms = now_ms() - parse_time("2 hours ago").unwrap();
        assert!((7_100_000..7_300_000).contains(&age_ms), "{age_ms}");
        let bad = "|-1|+5|@|@-5|yesterday|99999999999999999999|2026-02-30|01-02-26|01/02/2026|\
                   2026-01-31 12:00 CET|2026-01-31 1:00 PM|15M";
        for text in bad.split('|') {
            assert!(parse_position(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_setting_is_read_in_its_own_unit() {
        for (name, typed, value) in [
            ("retention.ms", "1d", "86400000"),
            ("retention.ms", "1h 30m", "5400000"),
            ("retention.ms", "-1", "-1"),
            ("retention.ms", "forever", "-1"),
            ("segment.ms", "9223372036854775807", "9223372036854775807"),
            ("log.retention.hours", "2d", "48"),
            ("segment.bytes", "10GiB", "10737418240"),
            ("max.message.bytes", "1.5 MB", "1500000"),
            ("producer_byte_rate", "1MiB/s", "1048576"),
            ("log.scrub.bytes.per.second", "1k", "1024"),
            ("retention.ms", "${env:KEEP}", "${env:KEEP}"),
            ("client.rack", "1d", "1d"),
        ] {
            assert_eq!(parse_setting(name, typed).as_deref(), Ok(value), "{typed}");
        }
        for (name, typed) in [
            ("retention.ms", "10GiB"),
            ("retention.ms", "10M"),
            ("retention.ms", "1,000"),
            ("retention.bytes", "1d"),
            ("log.retention.hours", "90m"),
        ] {
            assert!(parse_setting(name, typed).is_err(), "{name}={typed}");
        }
    }

    #[test]
    fn numbers_are_shown_in_larger_units() {
        assert_eq!(explain_setting("retention.ms", "604800000").unwrap(), "7d");
        assert_eq!(
            explain_setting("retention.bytes", "-1").unwrap(),
            "unlimited"
        );
        assert_eq!(
            explain_setting("segment.bytes", "1572864").unwrap(),
            "1.5 MiB"
        );
        assert_eq!(explain_setting("min.insync.replicas", "2000"), None);
        assert_eq!(
            [0, 10, 10 << 30].map(format_size),
            ["0 B", "10 B", "10 GiB"]
        );
        assert_eq!(
            [0, 250, 7_530_000].map(format_duration),
            ["0s", "250ms", "2h 5m"]
        );
    }
}
