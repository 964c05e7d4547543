//! Serving Fetch: what a connection remembers of its partitions, and its visits to their owners.
//!
//! An owner that has nothing more for a reader notes it down, and rings its bell at the next change.
//! Until then the reader need not ask again, so an idle partition costs a fetch nothing. Followers are
//! served in the same way, but up to the log end.

mod bell;
mod reader;
mod session;

pub use bell::{Bells, Watcher};
pub use reader::Outcome;
pub use session::{Readers, follower_of};
