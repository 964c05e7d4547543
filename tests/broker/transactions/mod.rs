//! Transactions, by raw requests.

mod coordinator;
mod fail_over;
mod producer;
