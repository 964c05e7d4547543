//! The transaction coordinator: producer epochs, the state of each transaction, and its markers.
//!
//! A [`TransactionCoordinator`] is the state machine of one partition of `__transaction_state`. Its
//! inputs are requests, the time and the outcomes of writes and markers. Its outputs are batches to
//! append, markers to send, responses and the next deadline.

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
