//! Cores, mailboxes, the ring, sockets, files and timers.
//!
//! Only this module names glommio, io_uring or libc, and only it holds `unsafe` code. Apart from
//! `device`, `host`, `in_flight`, `memory`, `probe` and a [`Mailbox`]'s sending side, everything here
//! must be used on a shard.
#![allow(unsafe_code)]

mod alarm;
mod blocking;
mod cores;
mod counters;
mod device;
mod disk;
mod executor;
mod file;
mod host;
mod in_flight;
mod mailbox;
mod memory;
mod probe;
mod ring;
mod socket;
mod splice;
mod sync;
mod task;
#[cfg(test)]
mod tests;
mod timer;

pub use alarm::Alarm;
pub use blocking::{compute, unblock};
pub use cores::CoreSelection;
pub use counters::{Counters, count, counters};
pub use device::BlockDevice;
pub use disk::{DirEntry, Disk, DiskFile, OpenMode};
#[cfg(any(test, feature = "unstable-internals"))]
pub use executor::run_on_shard;
pub use executor::{IoMode, ShardThread, io_mode};
pub use file::{RingDisk, SharedFile};
pub use host::*;
pub use in_flight::{DiskActivity, InFlight};
pub use mailbox::{Mailbox, bridge, reply};
#[cfg(feature = "unstable-internals")]
pub use memory::MemoryCgroup;
pub use memory::{default_budget_bytes, release_free_memory};
pub use probe::{StartError, check_host};
pub use ring::{RingUse, ring_use};
pub use socket::{Acceptor, Socket, Traffic};
pub use sync::{Permit, Receiver, Semaphore, Sender, Signal, oneshot};
pub use task::{spawn, spawn_background, yield_if_needed, yield_now};
pub use timer::{now_ms, sleep, sleep_until, steady_ms, turn_began};
