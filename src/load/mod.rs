//! The load generator behind `hayase bench`. It reaches a broker only through the client.
//!
//! A [`Workload`] says what to send. [`run`] takes the generator's threads through the phases of a
//! run and returns a [`Report`], and [`Comparison`] sets reports side by side.

mod bounds;
mod checker;
mod error;
mod find_rate;
mod floor;
mod generator;
mod hardware;
mod launcher;
mod local_broker;
mod local_cluster;
mod lock;
mod payload;
mod queue_checker;
mod recorder;
mod remote;
mod report;
mod run;
mod setup;
mod stamp;
mod template;
mod token;
mod topics;
mod units;
mod usage;
mod version;
mod workload;
mod write_back;

pub use bounds::Bounds;
pub use error::Error;
use error::cannot;
pub use find_rate::{CONFIRMING_FACTOR, find_rate};
pub use floor::measure_floor;
pub use launcher::ReservedPort;
#[cfg(feature = "unstable-internals")]
pub use launcher::{ServeCommand, reports_ready};
pub use local_broker::{LocalBroker, SpawnedBrokers};
pub use local_cluster::LocalCluster;
use lock::lock;
pub use remote::WorkerServer;
pub use report::{Comparison, HighestRate, History, Report, Series, read_results};
pub use run::run;
pub use setup::RunSetup;
pub use token::Token;
use units::{GIB, MIB};
pub use version::{VERSION, commit_of};
pub use workload::{
    Count, DriverFile, Overrides, Size, Sweep, SweepCase, TimeSpan, Workload, built_in_names,
};
