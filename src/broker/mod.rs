//! Starts and stops a broker, and wires its parts together.

mod first_user;
mod handle;
mod insecure_listeners;
mod watchdog;

pub use handle::{Broker, BrokerBuilder, BrokerError};
