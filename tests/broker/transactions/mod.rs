//! Transactions, by raw requests.

mod coordinator;
mod fail_over;
mod partition;
mod producer;
