//! `hayase migrate`: takes over a stopped Apache Kafka's directories in place, and hands them back.
//! `docs/migration.md` describes both.
//!
//! Each node is converted on its own. A direction first reads, and refuses what it cannot carry. It
//! then lists its changes as file edits, which `redo` stores and applies so that a crash loses none.
//!
//! | Modules | Job |
//! |---|---|
//! | `run`, `node`, `redo` | The order of a run, the node's directories and their locks, the edits |
//! | `take_over`, `folders`, `import` | From Kafka: the node, its partition folders, its metadata |
//! | `hand_back`, `logs`, `export` | To Kafka: the same three |
//! | `acls`, `replicas` | The refusals that keep access from widening, and a short replica from leading |
//! | `kraft`, `kafka_files` | Kafka's metadata log, and its other files |

mod acls;
mod error;
mod export;
mod folders;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
mod hand_back;
mod import;
mod kafka_files;
mod kraft;
mod logs;
mod node;
mod redo;
mod replicas;
mod report;
mod run;
#[cfg(feature = "unstable-internals")]
mod samples;
mod take_over;
#[cfg(test)]
mod tests;

pub use redo::Direction;
pub use report::Report;
pub use run::{Outcome, run};
