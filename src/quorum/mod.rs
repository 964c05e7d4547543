//! The Raft group that keeps the metadata, on a thread of its own.
//!
//! [`Control`] is all that the rest of the broker sees. Behind it, the tasks of the thread share a
//! `plane`:
//!
//! | Modules | Job |
//! |---|---|
//! | `join`, `session`, `forward`, `clocks` | Every node: finding the cluster, registration, heartbeats, commands, comparing clocks |
//! | `stall` | Every node: leaving service while its disk hangs |
//! | `office`, `roster`, `describe` | Raft's leader: the controller's decisions, and who is a member |
//! | `wire`, `channel`, `peers`, `network`, `server` | Messages between nodes, and who may send them |
//! | `member`, `store`, `format`, `journal` | openraft, its log and state machine, and their file |
//! | `state_file`, `recover` | Refusing an outdated file, and going on after the quorum is lost |

mod channel;
mod clock_file;
mod clocks;
mod control;
mod describe;
mod error;
mod format;
mod forward;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
mod join;
mod journal;
mod member;
mod network;
mod office;
mod peers;
mod plane;
mod recover;
mod roster;
mod server;
mod session;
mod stall;
mod stall_timer;
mod state_file;
mod store;
#[cfg(test)]
mod tests;
mod types;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(not(fuzzing))]
pub use control::{Control, ControlOptions};
pub use describe::{MemberState, QuorumDescription};
pub use error::{ControlError, QuorumStartError};
pub use recover::QuorumRecovery;
pub use stall_timer::DiskSample;

/// No update here can be left half done by a panic that the process survives.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
