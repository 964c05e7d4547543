//! Tests of several brokers together, one module for each subject.

mod cleaning;
mod commands;
mod control;
mod damage;
mod dev;
mod following;
mod quorum;
mod replication;
