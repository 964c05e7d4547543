//! The life cycle of a replica. `task` makes the transitions, except those into and out of
//! [`Lifecycle::Damaged`], which `mend` makes.
//!
//! ```text
//! Loading ──► Online ◄──► Damaged
//!    │         ▲  │          │
//!    │         │  ▼          │
//!    └───────► Offline ◄─────┘        any of them ──► (Closing) ──► Stopped
//! ```

use std::rc::Rc;

use super::open_log::OpenLog;
use crate::protocol::{ErrorCode, Offset};
use crate::runtime::Disk;
use crate::storage::{Checkpoint, DamageMap};

pub(super) enum Lifecycle<D: Disk> {
    /// The first attempt to open the log has not ended.
    Loading,
    Online(Rc<OpenLog<D>>),
    /// The log is open and has holes. The rest of it is served while peers fill them.
    Damaged {
        open: Rc<OpenLog<D>>,
        /// The holes cannot be filled, so the log has to be fetched anew.
        needs_new_copy: bool,
    },
    /// The log has failed, is missing, or is too damaged to open. With a scan of its files, peers can
    /// still read its good batches.
    Offline(Option<Rc<DamageMap<D>>>),
    /// The replica is stopping, and its log is being closed.
    Closing,
    /// Nothing touches the folder any more.
    Stopped(CloseOutcome),
}

impl<D: Disk> Lifecycle<D> {
    /// The open log, or the error that requests get in this state.
    pub fn open_log(&self) -> Result<&Rc<OpenLog<D>>, ErrorCode> {
        match self {
            Self::Online(open) | Self::Damaged { open, .. } => Ok(open),
            Self::Offline(_) => Err(ErrorCode::KafkaStorageError),
            Self::Loading | Self::Closing | Self::Stopped(_) => Err(ErrorCode::NotLeaderOrFollower),
        }
    }

    pub fn may_become(&self, next: &Self) -> bool {
        match (self, next) {
            (Self::Stopped(_), _) | (_, Self::Loading) => false,
            (Self::Closing, next) => matches!(next, Self::Stopped(_)),
            (Self::Loading | Self::Offline(_), next) => {
                !matches!(next, Self::Damaged { .. } | Self::Closing)
            }
            (Self::Online(old) | Self::Damaged { open: old, .. }, next) => match next.open_log() {
                Ok(new) => Rc::ptr_eq(old, new),
                Err(_) => !matches!(next, Self::Stopped(_)),
            },
        }
    }
}

/// What the broker's start found of a replica. The offsets are its checkpointed high watermark.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    /// It was assigned to this broker after the start.
    New,
    Stored(Checkpoint, Offset),
    /// It is in the ISR or ELR and has no folder, and nothing shows that it ever had a record.
    Missing,
    /// It has no folder, and may have had records.
    Lost(Checkpoint, Offset),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StopMode {
    /// Sync everything, so that the next start needs no recovery.
    Close,
    /// The folder is about to be removed.
    Discard,
}

/// How a replica's log was left, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CloseOutcome {
    /// Synced, or damaged and reported as lost.
    Clean,
    /// No write was waiting for a sync, but the next start must run recovery.
    NeedsRecovery,
    NotSynced,
}
