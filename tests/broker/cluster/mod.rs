//! Tests of several brokers together, one module for each subject.

mod control;
mod following;
mod quorum;
mod replication;
