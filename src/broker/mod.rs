//! Shards and connections.
