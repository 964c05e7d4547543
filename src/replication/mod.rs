//! One replica of one partition, as leader or follower. No I/O.
//!
//! A [`Replica`] takes events: metadata, writes, fsyncs, fetches and the time. It decides the high
//! watermark, which producers to answer, what a follower fetches or truncates, and which ISR to
//! propose. The broker and the simulator drive the same code. Times come from any monotonic clock.
//!
//! The assertions here check this module's own state and its caller's order of calls. Values from
//! clients, peers, the metadata or the disk are checked or clamped first, and never asserted.

mod follower;
mod isr;
mod leader;
mod log_view;
mod messages;
mod replica;
mod settings;
mod syncs;
#[cfg(test)]
mod tests;
mod waiters;

pub use self::isr::FollowerLag;
pub use self::log_view::{LogView, NO_EPOCH};
pub use self::messages::{
    BrokerStatus, FetchPosition, FetchReply, FollowerAction, FollowerFetch, IsrProposal, LogReport,
    ProposalOutcome,
};
pub use self::replica::{Replica, SavedRole};
pub use self::settings::{Acks, FlushPolicy, ReplicaSettings};
pub use self::syncs::SYNC_NOW;
