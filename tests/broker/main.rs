//! Tests of the real binary over real sockets, one module for each subject.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod bad_input;
mod batches;
mod bench;
mod client;
mod clocks;
mod cluster;
mod compatibility_page;
mod console;
mod crashes;
mod data_directory;
mod directories;
mod dump_log;
mod every_version;
mod fetching;
mod folders;
mod format_1;
mod format_2;
mod framing;
mod groups;
mod host;
mod idempotence;
mod kafka_variables;
mod limits;
mod maintenance;
mod manual_links;
mod migrate;
mod monitoring;
mod open_files;
mod positions;
mod power_cuts;
mod repair;
mod run_time_settings;
mod security;
mod settings;
mod shard_moves;
mod shares;
mod topics;
mod transactions;
mod tune;
mod tuning_files;
mod volume;
