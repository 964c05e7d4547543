//! Load from several machines.
//!
//! Each worker runs its share of the generator's threads on its own copy of the run's state. The
//! coordinator drives the run as if those threads were its own: every few milliseconds it sends each
//! worker the phase and the others' totals, and gets that worker's progress back.

mod channel;
mod coordinator;
mod messages;
mod worker;

pub(super) use coordinator::RemoteWorker;
pub use worker::WorkerServer;
