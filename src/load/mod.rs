//! The load generator behind `hayase bench`. It reaches a broker only through the client.
//!
//! A [`Workload`] says what to send. [`run`] takes the generator's threads through the phases of a
//! run and returns a [`Report`], and [`Comparison`] sets reports side by side.

mod checker;
mod error;
mod floor;
mod generator;
mod hardware;
mod launcher;
mod local_broker;
mod local_cluster;
mod lock;
mod payload;
mod recorder;
mod report;
mod run;
mod setup;
mod stamp;
mod template;
mod topics;
mod units;
mod usage;
mod workload;
mod write_back;

pub use error::Error;
use error::cannot;
pub use floor::measure_floor;
#[cfg(feature = "unstable-internals")]
pub use launcher::{ReservedPort, ServeCommand, reports_ready};
pub use local_broker::{LocalBroker, SpawnedBrokers};
pub use local_cluster::LocalCluster;
use lock::lock;
pub use report::{Comparison, Report};
pub use run::run;
pub use setup::RunSetup;
use units::{GIB, MIB};
pub use workload::{Overrides, Size, TimeSpan, Workload, parse_pair};
