//! Partition folders on their way from Apache Kafka to Hayase and back.
//!
//! Both brokers use the same segments, so only the small files beside them change. [`adopt`] and
//! [`release`] return those changes as [`FileEdit`]s, for the caller to store and then apply.

mod adopt;
mod edit;
mod files;
mod release;
mod tail;

pub use adopt::adopt;
pub use edit::FileEdit;
pub use release::{own_file_removals, release};
#[cfg(test)]
pub use {adopt::Adoption, tail::AdoptError};
