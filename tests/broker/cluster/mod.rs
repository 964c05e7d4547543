//! Tests of several brokers together, one module for each subject.

mod cleaning;
mod commands;
mod control;
mod damage;
mod dev;
mod following;
mod hung_disk;
mod mending;
mod quorum;
mod recover;
mod replication;
mod upgrade;
