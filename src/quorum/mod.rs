//! The Raft group that keeps the metadata, on a thread of its own.
//!
//! [`Control`] is all that the rest of the broker sees. Behind it, `voter` drives openraft,
//! `store` gives openraft its log and state machine, and `journal` is the file that holds both.

mod control;
mod format;
mod journal;
mod store;
#[cfg(test)]
mod tests;
mod types;
mod voter;

pub use control::{Control, ControlError};
