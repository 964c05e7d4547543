//! The Raft group that holds the metadata.
