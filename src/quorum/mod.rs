//! The Raft group that keeps the metadata, on a thread of its own.
//!
//! [`Control`] is the only handle that the rest of the broker uses. The thread's tasks share one
//! `QuorumState`, which is this node as a member of Raft. `QuorumController` builds on it, and
//! `BrokerLifecycle` on both.
//!
//! | Modules | Job |
//! |---|---|
//! | `control`, `state` | Starting and stopping the thread, and the shared state |
//! | `join`, `founding`, `lifecycle`, `forward` | Every node: finding or founding the cluster, registration, heartbeats, commands |
//! | `clock_sampling`, `clock_file` | Every node: feeding and storing the trusted time |
//! | `stall` | Every node: being fenced while its disk hangs |
//! | `leader`, `description` | The Raft leader: its lease, learners and leadership transfer |
//! | `decisions`, `active_controller`, `membership` | The Raft leader: running the controller, and choosing the voters |
//! | `wire`, `channel`, `peers`, `network`, `server` | Messages between nodes, and who may send them |
//! | `relay` | Kafka's tools on the controller listener |
//! | `member`, `store`, `format`, `journal` | openraft, its log and state machine, and their file |
//! | `state_file`, `journal_check` | Refusing an outdated journal |
//! | `recover` | Continuing after the quorum is lost |
//! | `import`, `stored` | Taking the metadata over from Kafka, and reading it to hand it back |

mod active_controller;
mod channel;
mod clock_file;
mod clock_sampling;
mod control;
mod decisions;
mod description;
mod error;
mod format;
mod forward;
mod founding;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
mod import;
mod join;
mod journal;
mod journal_check;
mod leader;
mod lifecycle;
mod lock;
mod member;
mod membership;
mod network;
mod peers;
mod recover;
mod relay;
mod server;
mod stall;
mod state;
mod state_file;
mod store;
mod stored;
#[cfg(test)]
mod tests;
mod types;
mod wire;

#[cfg(not(fuzzing))]
pub use control::{Control, ControlOptions};
pub use description::{MemberState, QuorumDescription};
pub use error::{ControlError, QuorumStartError};
pub use import::{Import, ImportedMetadata};
pub use peers::{address, split_address};
pub use recover::QuorumRecovery;
pub use relay::RelayedConnection;
pub use stored::StoredMetadata;
pub use types::RaftId;
pub use wire::{KraftPosition, VoterChange};
