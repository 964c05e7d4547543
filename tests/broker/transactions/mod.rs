//! Transactions, by raw requests.

mod abort_by_offset;
mod coordinator;
mod fail_over;
pub mod offsets;
mod partition;
pub mod producer;
