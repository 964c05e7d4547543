//! Tests of several brokers together, one module for each subject.

mod control;
mod replication;

mod following;
