//! `--http`, the metrics and the log.

mod clients;
mod health;
mod lag_in_time;
mod logs;
mod metrics;
mod storage;
mod transactions;

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use crate::support::*;

const HTTP: (&str, &str) = ("http.address", "127.0.0.1:0");

/// A broker's HTTP listener.
#[derive(Clone, Copy)]
pub struct Http(SocketAddr);

impl Http {
    /// That of the latest run.
    pub fn of(broker: &Broker) -> Self {
        Self::in_log(|| broker.stderr())
    }

    fn in_log(log: impl Fn() -> String) -> Self {
        let find = || {
            let log = log();
            let (address, _) = log.rsplit_once("http://")?.1.split_once('/')?;
            address.parse().ok()
        };
        Self(wait_for("the HTTP address", find))
    }

    pub fn address(self) -> SocketAddr {
        self.0
    }

    fn connect(self) -> TcpStream {
        let stream = TcpStream::connect(self.0).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream
    }

    /// The status and the body.
    fn send(self, request: &str) -> (u16, String) {
        let (mut stream, mut response) = (self.connect(), Vec::new());
        stream.write_all(request.as_bytes()).unwrap();
        // A refused request may be cut off with a reset, after its answer.
        let _ = stream.read_to_end(&mut response);
        let response = String::from_utf8(response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (head[9..12].parse().unwrap(), body.to_owned())
    }

    fn get(self, path: &str) -> (u16, String) {
        self.send(&format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n"))
    }

    fn wait_for_answer(self, path: &str, status: u16, words: &str) {
        wait_until(&format!("{path} to say {words:?}"), || {
            let answer = self.get(path);
            answer.0 == status && answer.1.contains(words)
        });
    }

    pub fn scrape(self) -> Metrics {
        let (status, page) = self.get("/metrics");
        assert_eq!((status, page.lines().last()), (200, Some("# EOF")));
        let mut series = BTreeMap::new();
        for line in page.lines().filter(|line| !line.starts_with('#')) {
            let (name, value) = line.rsplit_once(' ').unwrap();
            let twin = series.insert(name.to_owned(), value.parse().unwrap());
            assert_eq!(twin, None, "{name}");
        }
        Metrics { page, series }
    }

    /// Until the series has the seconds that have passed since `since_ms`, or since a few milliseconds later.
    #[track_caller]
    pub fn wait_for_age(self, series: &str, since_ms: i64) {
        let age = || (now_ms() - since_ms) as f64 / 1e3;
        wait_until(&format!("{series} to be about {}", age()), || {
            let (least, value, most) = (age() - 0.1, self.scrape().sum(series), age());
            value.is_some_and(|value| (least..=most).contains(&value))
        });
    }

    /// Until [`Metrics::sum`] gives `value`.
    #[track_caller]
    pub fn wait_for_sum(self, prefix: &str, value: f64) {
        let what = format!("{prefix} to be {value}");
        wait_until(&what, || self.scrape().sum(prefix) == Some(value));
    }
}

pub struct Metrics {
    page: String,
    /// By name and labels, as they are written.
    series: BTreeMap<String, f64>,
}

impl Metrics {
    /// Of the series that begin so, if there are any.
    pub fn sum(&self, prefix: &str) -> Option<f64> {
        let meant = self.series.iter().filter(|it| it.0.starts_with(prefix));
        meant.map(|(_, value)| *value).reduce(|a, b| a + b)
    }
}
