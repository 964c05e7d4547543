//! The command line: one file per subcommand.

mod acl;
mod bench;
mod cluster;
mod command;
mod completions;
mod config;
mod console;
mod consume;
mod dev;
mod dump_log;
mod failure;
mod group;
mod health;
mod logging;
mod migrate;
mod offline;
mod options;
mod output;
mod produce;
mod profile;
mod profiles;
mod progress;
mod quota;
mod repair;
mod serve;
mod topic;
mod transaction;
mod trim;
mod tune;
mod user;

pub use self::command::run;
use self::failure::Failure;
