//! Starts and stops a broker, and wires its parts together.

mod exposure;
mod first_user;
mod handle;
mod watchdog;

pub use handle::{Broker, BrokerBuilder, BrokerError};
