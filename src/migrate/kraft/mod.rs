//! Kafka's metadata log, `__cluster_metadata-0`: its records, and the state that they add up to.
//! Only `folder` does I/O.

mod control;
mod decode;
mod encode;
mod error;
mod folder;
mod image;
mod reader;
mod writer;

pub use control::KraftVoter;
#[cfg(test)]
pub use error::KraftError;
pub use folder::{create_folder, read_folder};
pub use image::{KraftBroker, KraftImage, KraftPartition, KraftTopic, METADATA_VERSION, resource};
pub use reader::KraftLog;
#[cfg(feature = "unstable-internals")]
pub use writer::{bootstrap_snapshot, segment};
