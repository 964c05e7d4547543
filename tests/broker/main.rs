//! Tests of the real binary over real sockets, one module for each subject.

#[path = "../support/mod.rs"]
mod support;

mod client;
mod crashes;
mod fetching;
mod folders;
mod groups;
mod host;
mod positions;
mod volume;
