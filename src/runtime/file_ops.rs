//! The file operations that may block, each as one operation on the ring or on an I/O thread.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, RawFd};

use bytes::{Bytes, BytesMut};
use io_uring::opcode;
use io_uring::types::{Fd, FsyncFlags};
use rustix::io::{ReadWriteFlags, pread, pwritev2};

use super::io_mode::has_ring;
use super::isolation::{DiskThreads, Operation};
use super::{MAX_VECTORS, preallocate, ring, workers, write_vectored_at};

/// An open file that an operation can hold until it ends.
pub(super) trait FileHandle: Clone + Send + Unpin + 'static {
    fn std(&self) -> &File;

    /// The threads of the file's disk, if that is isolated.
    fn threads(&self) -> Option<&DiskThreads>;

    fn fd(&self) -> RawFd {
        self.std().as_raw_fd()
    }

    fn uses_ring(&self) -> bool {
        has_ring() && self.threads().is_none()
    }
}

/// Runs `job` on an I/O thread. It fails by itself only if the file's disk is suspended.
pub(super) async fn on_thread<F: FileHandle, T: Send + 'static>(
    file: &F,
    operation: Operation,
    job: impl FnOnce(&F) -> T + Send + 'static,
) -> io::Result<T> {
    let owned = file.clone();
    let job = move || job(&owned);
    match file.threads() {
        Some(threads) => threads.run(operation, job).await,
        None => Ok(workers::run(job).await),
    }
}

/// `fdatasync`, or `fsync` for a directory.
pub(super) async fn sync(
    file: &impl FileHandle,
    is_directory: bool,
    unsynced_bytes: u64,
) -> io::Result<()> {
    if !file.uses_ring() {
        let operation = Operation::sync(unsynced_bytes);
        return on_thread(file, operation, move |file| match is_directory {
            true => file.std().sync_all(),
            false => file.std().sync_data(),
        })
        .await?;
    }
    let file = file.clone();
    let mut flags = FsyncFlags::empty();
    flags.set(FsyncFlags::DATASYNC, !is_directory);
    let entry = opcode::Fsync::new(Fd(file.fd())).flags(flags).build();
    // SAFETY: the operation holds the file, and points to no memory.
    unsafe { ring::submit(entry, file) }.await.0.map(drop)
}

/// Appends at most `length` bytes to `buffer`, which must have room for them. If the disk is
/// suspended, the buffer is left empty.
pub(super) async fn read(
    file: &impl FileHandle,
    position: u64,
    buffer: &mut BytesMut,
    length: usize,
) -> io::Result<usize> {
    let (file, mut owned) = (file.clone(), std::mem::take(buffer));
    let result;
    (result, *buffer) = if file.uses_ring() {
        let target = owned.spare_capacity_mut()[..length].as_mut_ptr().cast();
        let entry = opcode::Read::new(
            Fd(file.fd()),
            target,
            u32::try_from(length).unwrap_or(u32::MAX),
        );
        // SAFETY: the operation holds the file and the buffer, which has room for `length`.
        let reading = unsafe { ring::submit(entry.offset(position).build(), (file, owned)) };
        let (result, (_, owned)) = reading.await;
        (result, owned)
    } else {
        on_thread(&file, Operation::default(), move |file| {
            let read = pread(
                file.std(),
                &mut owned.spare_capacity_mut()[..length],
                position,
            );
            (
                read.map(|(filled, _)| filled.len())
                    .map_err(io::Error::from),
                owned,
            )
        })
        .await?
    };
    // SAFETY: the kernel has filled that many bytes.
    result.inspect(|read| unsafe { buffer.set_len(buffer.len() + read) })
}

/// Writes some of `parts`, and leaves them as they are.
pub(super) async fn write(
    file: &impl FileHandle,
    position: u64,
    parts: &mut Vec<Bytes>,
) -> io::Result<usize> {
    let (file, owned) = (file.clone(), std::mem::take(parts));
    let result;
    (result, *parts) = if file.uses_ring() {
        let vectors = Vec::from_iter(owned.iter().take(MAX_VECTORS).map(|part| libc::iovec {
            iov_base: part.as_ptr().cast_mut().cast(),
            iov_len: part.len(),
        }));
        let entry = opcode::Writev::new(Fd(file.fd()), vectors.as_ptr(), vectors.len() as u32);
        let entry = entry.offset(position).build();
        // SAFETY: the operation holds the file, the vectors and the bytes that they point to.
        let (result, (_, _, owned)) = unsafe { ring::submit(entry, (file, vectors, owned)) }.await;
        (result, owned)
    } else {
        let operation = Operation::write(owned.iter().map(|part| part.len() as u64).sum());
        on_thread(&file, operation, move |file| {
            let slices = Vec::from_iter(owned.iter().take(MAX_VECTORS).map(|it| IoSlice::new(it)));
            (write_vectored_at(file.std(), &slices, position), owned)
        })
        .await?
    };
    result
}

/// Writes some of `bytes`, and makes that durable.
pub(super) async fn write_synced(
    file: &impl FileHandle,
    position: u64,
    bytes: &Bytes,
) -> io::Result<usize> {
    let (file, bytes) = (file.clone(), bytes.clone());
    if !file.uses_ring() {
        let (flags, operation) = (ReadWriteFlags::DSYNC, Operation::sync(bytes.len() as u64));
        let written = on_thread(&file, operation, move |file| {
            pwritev2(file.std(), &[IoSlice::new(&bytes)], position, flags)
        });
        return Ok(written.await??);
    }
    let length = u32::try_from(bytes.len()).unwrap_or(u32::MAX);
    let entry = opcode::Write::new(Fd(file.fd()), bytes.as_ptr(), length);
    let entry = entry.offset(position).rw_flags(libc::RWF_DSYNC).build();
    // SAFETY: the operation holds the file and the bytes.
    unsafe { ring::submit(entry, (file, bytes)) }.await.0
}

/// Allocates space without changing the file's length.
pub(super) async fn reserve(file: &impl FileHandle, position: u64, length: u64) -> io::Result<()> {
    let file = file.clone();
    if !file.uses_ring() {
        let reserved = on_thread(&file, Operation::write(0), move |file| {
            preallocate(file.std(), position, length)
        });
        return reserved.await?;
    }
    let entry = opcode::Fallocate::new(Fd(file.fd()), length).offset(position);
    let entry = entry.mode(libc::FALLOC_FL_KEEP_SIZE).build();
    // SAFETY: the operation holds the file, and points to no memory.
    unsafe { ring::submit(entry, file) }.await.0.map(drop)
}
