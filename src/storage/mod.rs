//! Partition logs in Kafka's file format. `docs/storage.md` describes the files and the guarantees.
//!
//! [`Log`] is one open log: appends, reads, flushes, recovery, retention and compaction. It knows
//! nothing of replication, and is given the high watermark where it needs one. All its I/O goes
//! through [`crate::runtime::Disk`], so the same code runs on the simulated disk.
//!
//! A [`journal`] makes the small writes of many logs durable together.
//!
//! [`Damage`] is corruption or loss of bytes that were once durable, unlike a torn tail, which
//! recovery truncates. The unreadable offsets are a hole. [`mend`] fills a hole from other
//! replicas, and [`repair`] gives up its records.

mod appended;
mod bounds;
pub mod checkpoint;
mod cleaner;
mod damage_map;
pub mod data_dir;
pub mod dir_checkpoints;
mod epochs;
mod error;
mod expected_segments;
mod file_range;
pub mod folder;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
pub mod index;
pub mod journal;
pub mod kafka;
mod listing;
mod log;
pub mod lost;
mod markers;
pub mod mend;
pub mod numbers;
mod open_files;
mod producers;
mod recent_batches;
pub mod repair;
pub mod replica_dirs;
mod scan;
mod segment;
pub mod sequences;
#[cfg(any(test, feature = "unstable-internals"))]
pub mod sim;
pub mod snapshot;
pub mod stall_timer;
pub mod synced;
pub mod transactions;
mod truncation;
mod validator;

pub use appended::Appended;
pub use checkpoint::Checkpoint;
pub use damage_map::DamageMap;
pub use data_dir::DataDir;
pub use error::{CopyError, Damage, LogError, ReadError};
pub use file_range::FileRange;
pub use log::{
    AppendError, Compacted, CopyPace, Export, FolderCopy, Log, Lookup, TailPart, TimedOffset,
};
pub use open_files::{DescriptorPermit, DescriptorPool, SegmentOpenBudget, limit_open_files};
pub use sequences::PossibleRetry;
