//! Transactions, by raw requests.

mod coordinator;
mod fail_over;
mod offsets;
mod partition;
pub mod producer;
