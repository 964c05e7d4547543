//! What the command line and the web console share: questions that take several of the client's
//! calls to answer, and the values that people type. It works with any Kafka cluster, and prints
//! nothing.

pub mod filter;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
pub(crate) mod health;
pub mod lag;
pub mod names;
pub mod range;
pub mod record;
pub mod reset;
pub mod sizes;
pub mod values;
