//! The transaction coordinator. No I/O.
//!
//! A [`TransactionCoordinator`] is the state machine of one partition of `__transaction_state`. Requests, the
//! time and the outcomes of writes and markers go in. Records to append, markers to send and the
//! next deadline come out, and each request is answered through the [`ReplySender`] that came with it.

mod coordinator;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
mod record;
mod request;
mod rules;
mod settings;
#[cfg(test)]
mod tests;

pub use self::coordinator::{PendingMarkers, TransactionCoordinator};
pub use self::record::{TransactionMetadata, TransactionState};
pub use self::request::{TopicPartitionSet, TransactionProtocol, TransactionRequest};
pub use self::settings::TransactionSettings;
