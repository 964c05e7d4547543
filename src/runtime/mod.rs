//! Shards and their I/O: the executor, mailboxes between shards, io_uring or epoll, sockets, files and timers.
//!
//! A shard is one thread, usually pinned to one core. Only this module names glommio, io_uring or libc,
//! or knows whether a shard has a ring. Only it holds `unsafe` code.
//!
//! Most items use the calling shard's thread-local state, and must be used on a shard. These need not:
//! - [`Signal`], [`Semaphore`], [`oneshot`], [`Gather`], [`race`], [`FileTail`] and the [`Disk`] traits work on any single-threaded executor.
//! - `allocator`, `child`, `cores`, `device`, `file_syscalls`, `host`, `in_flight`, `memory`, `probe` and a
//!   [`Mailbox`]'s sending side work on any thread.
#![allow(unsafe_code)]

mod aligned;
mod allocator;
mod blocking;
mod child;
mod cores;
mod counters;
mod device;
mod disk;
mod driver;
mod epoll;
mod executor;
mod file;
mod file_ops;
mod file_syscalls;
mod file_tail;
mod gather;
mod host;
mod in_flight;
mod io_mode;
mod isolation;
mod mailbox;
mod memory;
mod pending_events;
mod pipes;
mod probe;
mod race;
mod ring;
mod run_queue;
mod socket;
mod splice;
mod sync;
mod task;
#[cfg(test)]
mod tests;
mod timer;
mod worker_cpu;
mod workers;

pub use aligned::aligned_buffer;
#[cfg(feature = "cli")]
pub use allocator::CountingAllocator;
pub use blocking::{compute, unblock};
pub use child::{confine_child, stop_signals, terminate_child};
pub use cores::CoreSelection;
pub use counters::{Counters, RingUse, count, counters};
pub use device::BlockDevice;
pub use disk::{DirEntry, Disk, DiskFile, DiskSample, DiskSpace, OpenMode};
pub use driver::ring_use;
#[cfg(any(test, feature = "unstable-internals"))]
pub use executor::run_on_shard;
pub use executor::{ShardGroup, ShardThread};
pub use file::{RingDisk, SharedFile};
pub use file_syscalls::*;
pub use file_tail::{FileTail, ReadSource};
pub use gather::{Gather, GatherSender};
pub use host::*;
pub use in_flight::{DiskActivity, InFlight};
pub use io_mode::{IoMode, io_mode};
pub use isolation::IsolatedDisk;
pub use mailbox::{Mailbox, bridge, reply};
#[cfg(feature = "unstable-internals")]
pub use memory::MemoryCgroup;
pub use memory::{default_budget_bytes, release_free_memory};
pub use probe::{StartError, check_host};
pub use race::race;
pub use socket::{Acceptor, Socket, Traffic};
pub use sync::{Permit, Receiver, Semaphore, Sender, Signal, oneshot};
pub use task::{spawn, spawn_background, yield_if_needed, yield_now};
pub use timer::{now_ms, sleep, sleep_until, steady_ms, take_time_asleep, turn_began};
pub use worker_cpu::{ThreadId, thread_id, worker_cpu_times};
