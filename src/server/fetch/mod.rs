//! Serves Fetch: the partitions that a connection remembers between requests, and reading them on
//! the shards that own them.
//!
//! A partition with no more records for a client keeps the client's waker, and wakes it at the next
//! change. Until then the partition is not read again, so an idle partition costs a fetch nothing.
//! Followers are served in the same way, but up to the log end offset.

mod context;
mod locality;
mod session;

pub use context::PartitionFetchResult;
pub use locality::ConsumerPlace;
pub use session::{FetchSessions, SavedSession, follower_of};
