//! Options and value formats that the client subcommands share.

use std::time::{Duration, SystemTime};

use crate::client::{Admin, ConnectionConfig, Error, Position};

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub(super) struct Cluster {
    /// Brokers to find the cluster through, separated by commas
    #[arg(
        short,
        long,
        global = true,
        value_name = "HOST:PORT",
        default_value = "127.0.0.1:9092"
    )]
    bootstrap_server: String,
    /// How long to wait for a broker
    #[arg(long, global = true, value_name = "TIME", default_value = "30s", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
}

impl Cluster {
    pub fn config(&self) -> ConnectionConfig {
        let mut config = ConnectionConfig::new(&self.bootstrap_server);
        config.request_timeout = self.timeout;
        config
    }

    pub fn admin(&self) -> Result<Admin, Error> {
        Admin::connect(self.config())
    }
}

pub(super) fn parse_pair(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.to_owned(), value.to_owned())),
        _ => Err("expected NAME=VALUE".to_owned()),
    }
}

pub(super) fn parse_position(text: &str) -> Result<Position, String> {
    let since_epoch = |time: SystemTime| {
        time.duration_since(SystemTime::UNIX_EPOCH)
            .map_or(0, |time| time.as_millis() as i64)
    };
    let count = |digits: &str| digits.parse::<i64>().ok().filter(|number| *number >= 0);
    let position = match text {
        "start" | "beginning" | "earliest" => Some(Position::Start),
        "end" | "latest" => Some(Position::End),
        _ => count(text).map(Position::Offset).or_else(|| {
            let ago = || {
                Some(
                    SystemTime::now()
                        .checked_sub(humantime::parse_duration(text).ok()?)
                        .map_or(0, since_epoch),
                )
            };
            let date = || humantime::parse_rfc3339_weak(text).ok().map(since_epoch);
            text.strip_prefix('@')
                .and_then(count)
                .or_else(date)
                .or_else(ago)
                .map(Position::Time)
        }),
    };
    position.ok_or_else(|| {
        "expected start, end, an offset, a UTC time (2026-01-31T12:00:00Z), @MILLISECONDS or an age (15m)".to_owned()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_in_every_form() {
        assert_eq!(parse_position("start"), Ok(Position::Start));
        assert_eq!(parse_position("end"), Ok(Position::End));
        assert_eq!(parse_position("0"), Ok(Position::Offset(0)));
        assert_eq!(parse_position("@1500"), Ok(Position::Time(1500)));
        assert_eq!(
            parse_position("1970-01-01T00:00:01.5Z"),
            Ok(Position::Time(1500))
        );
        assert_eq!(parse_position("1000years"), Ok(Position::Time(0)));
        for bad in ["", "-1", "@", "@-5", "yesterday", "99999999999999999999"] {
            assert!(parse_position(bad).is_err(), "{bad:?}");
        }
    }
}
