//! Tests of several brokers together, one module for each subject.

mod cleaning;
mod commands;
mod control;
mod controllers;
mod damage;
mod dev;
mod following;
mod hung_disk;
mod mending;
mod quorum;
mod racks;
mod rebalancing;
mod recover;
mod replication;
mod tiering;
mod unclean;
mod unreachable;
mod upgrade;
mod warnings;
