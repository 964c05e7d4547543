//! What tests of the real binary share: a broker process, a cluster of them, a raw client, and common requests.

// Each test binary uses its own part of this.
#![allow(dead_code, unused_imports, unused_macros)]

mod admin;
mod client;
mod clock;
mod cluster;
mod issuer;
mod process;
mod quotas;
mod records;
mod security;
mod shell;

use std::io::Write;
use std::time::{Duration, Instant};

pub use client::{Client, error_of, text, topic_name};
pub use clock::{DAY_SECONDS, FakeClock};
pub use cluster::{Cluster, Placement};
pub use hayase::load::ReservedPort;
pub use issuer::{CLIENT_SECRET, Issuer, claims};
pub use process::{
    ANY_PORT, Broker, BrokerBuilder, free_port, hayase, serve_command, signal, without_settings,
};
pub use quotas::{QuotaEntity, alter_quotas};
pub use records::{
    Stored, batch, batch_of, edit_header, fetch_request, keyed_batch, now_ms, produce_request,
    stored_records,
};
pub use security::{Authority, accepting, jaas, login, security};
pub use shell::{Running, Shell};

/// A protocol message with these fields set: `message!(HeartbeatRequest; generation_id: 3)`.
macro_rules! message {
    ($type:ty; $($field:ident: $value:expr),* $(,)?) => {{
        let mut message = <$type>::default();
        $(message.$field = $value;)*
        message
    }};
}
pub(crate) use message;

/// Only a failing test waits this long, so it can be long enough for a badly overloaded machine.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// Polls until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    let mut pause = Duration::from_millis(2);
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(start.elapsed() < DEADLINE, "timed out waiting for {what}");
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}

/// Polls until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Says that a test cannot run here, past the capture of its output. In CI that is a failure.
pub fn skip(reason: &str) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{reason}");
    let test = std::thread::current();
    let _ = writeln!(
        std::io::stderr(),
        "skipped {}: {reason}",
        test.name().unwrap_or_default()
    );
}
