//! The load generator behind `hayase bench`. It reaches a broker only through the client.
//!
//! A [`Workload`] says what to send. [`run`] steers the generator's threads through the phases of a
//! run and returns a [`Report`], and [`Comparison`] sets reports side by side.

mod checker;
mod floor;
mod generator;
mod hardware;
mod launcher;
mod local_broker;
mod local_cluster;
mod payload;
mod recorder;
mod report;
mod run;
mod topics;
mod usage;
mod workload;

pub use floor::measure_floor;
#[cfg(feature = "unstable-internals")]
pub use launcher::{ReservedPort, ServeCommand, reports_ready};
pub use local_broker::{LocalBroker, OwnBroker};
pub use local_cluster::LocalCluster;
pub use report::{Comparison, Format, Report};
pub use run::{Setup, run};
pub use workload::{Overrides, Size, Span, Workload, parse_pair};

/// Why a benchmark could not be run or reported, in words for its user.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl From<crate::client::Error> for Error {
    fn from(error: crate::client::Error) -> Self {
        Self(error.to_string())
    }
}

/// For `map_err`: puts what was being done before the cause.
fn cannot<E: std::fmt::Display>(action: impl std::fmt::Display) -> impl FnOnce(E) -> Error {
    move |cause| Error(format!("cannot {action}: {cause}"))
}

/// A thread that panics fails the run, so what it left behind only feeds partial results.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

const MIB: f64 = (1u64 << 20) as f64;
const GIB: f64 = (1u64 << 30) as f64;
