//! The interface of a remote store. The broker and the simulator each implement it.

// The futures stay on the shard that made them, so they need no `Send` bound.
#![allow(async_fn_in_trait)]

use std::ops::Range;

use bytes::Bytes;

pub const STREAMED_BYTES: usize = 2 << 20;

/// Its text has no credential.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RemoteError {
    #[error("the remote store has no object {0}")]
    NotFound(String),
    #[error("the remote store's object {0} is not what was uploaded")]
    Corrupt(String),
    #[error("{0}")]
    Failed(String),
}

/// Keys are paths with `/`, and a folder is a prefix of keys, without the last `/`. No method blocks
/// the calling shard, and each ends after a time, with or without success.
pub trait Store: 'static {
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), RemoteError>;

    /// Uploads what `next` gives, until it gives `None`, with at most `width` parts in flight.
    async fn put_pieces<E: From<RemoteError>>(
        &self,
        key: &str,
        width: usize,
        next: impl AsyncFnMut() -> Result<Option<Bytes>, E>,
    ) -> Result<(), E>;

    async fn get(&self, key: &str) -> Result<Bytes, RemoteError>;

    /// Gives `each` the range in order, as it arrives. At most [`STREAMED_BYTES`] of it are in memory.
    async fn get_pieces<E: From<RemoteError>>(
        &self,
        key: &str,
        range: Range<u64>,
        each: impl AsyncFnMut(Vec<Bytes>) -> Result<(), E>,
    ) -> Result<(), E>;

    async fn copy(&self, from: &str, to: &str) -> Result<(), RemoteError>;

    /// The names of the folders directly in `folder`.
    async fn list_folders(&self, folder: &str) -> Result<Vec<String>, RemoteError>;

    /// Removes all that is under `folder`, unfinished uploads too. Succeeds if there is nothing.
    async fn remove_folder(&self, folder: &str) -> Result<(), RemoteError>;
}
