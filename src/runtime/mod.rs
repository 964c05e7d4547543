//! Cores, mailboxes, the ring, sockets, files and timers.
//!
//! Only this module names glommio, io_uring or libc, and only it holds `unsafe` code.
#![allow(unsafe_code)]

mod disk;

pub use disk::{DirEntry, Disk, DiskFile, OpenMode};
