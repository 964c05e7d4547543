//! Transactions, by raw requests.

mod coordinator;
mod fail_over;
pub mod offsets;
mod partition;
pub mod producer;
