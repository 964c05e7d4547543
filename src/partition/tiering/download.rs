//! Starts the downloads that fill the cache. Each runs in a task of its own, so it outlives the request
//! that asked for it, and no request waits for the store unless it chooses to.

use std::fmt::Display;
use std::hash::Hash;
use std::rc::Rc;

use super::failure::{RemoteOperation, report_failure};
use crate::metadata::RemoteSegment;
use crate::partition::env::{Environment, FileOf, ReplicaEvent};
use crate::partition::remote_cache::{Entries, Entry, SegmentIndex, Unavailable};
use crate::partition::state::Partition;
use crate::partition::throttle::Copying;
use crate::remote::{Chunk, Manifest, PartitionFolder, RemoteError, STREAMED_BYTES};
use crate::runtime::{Disk, DiskFile, OpenMode, Permit};
use crate::storage::Log;
use crate::storage::snapshot::ProducerState;

/// `None` while it is being downloaded. The partition's fetches are woken when that ends.
pub(super) type Cached<T> = Result<Option<T>, Unavailable>;

/// `download` gives `None` if nobody wants its result any more.
fn cached<E: Environment, K: Eq + Hash, T: Clone + 'static, F>(
    partition: &Rc<Partition<E>>,
    (entries, key): (&Entries<K, T>, K),
    download: impl FnOnce(Rc<Partition<E>>, Rc<Entry<T>>) -> F,
) -> Cached<T>
where
    F: Future<Output = Result<Option<T>, RemoteError>> + 'static,
{
    let Some((entry, is_new)) = entries.ask((partition.id, key), partition.env().steady_ms())
    else {
        return Ok(None);
    };
    if is_new {
        let (owned, entry) = (partition.clone(), entry.clone());
        let download = download(owned.clone(), entry.clone());
        partition.env().spawn(async move {
            let result = download.await.inspect_err(|error| {
                report_failure(owned.env(), RemoteOperation::Download, &owned, error);
            });
            let outcome = result.ok().flatten().ok_or(Unavailable);
            if outcome.is_err() {
                entry.place.take();
            }
            entry.outcome.replace(Some(outcome));
            entry.used_ms.set(owned.env().steady_ms());
            owned.context.remote_cache.changed.notify();
            owned.wake_fetches();
        });
    }
    entry.get()
}

pub(in crate::partition) fn store_of<E: Environment>(
    partition: &Partition<E>,
) -> Result<&E::Store, RemoteError> {
    let missing =
        || RemoteError::Failed("remote.log.storage.system.enable is false on this broker".into());
    partition.env().store().ok_or_else(missing)
}

fn folder_of<E: Environment>(partition: &Partition<E>, segment: &RemoteSegment) -> String {
    PartitionFolder::new(&partition.topic, partition.id).of_segment(segment)
}

pub(super) fn index<E: Environment>(
    partition: &Rc<Partition<E>>,
    segment: &RemoteSegment,
) -> Cached<Rc<SegmentIndex>> {
    let key = (&partition.context.remote_cache.indexes, segment.name);
    cached(partition, key, |partition, _| {
        let (folder, end) = (folder_of(&partition, segment), segment.end);
        async move {
            let _memory = partition.context.remote_cache.memory(0).await;
            let store = store_of(&partition)?;
            let mut manifest = Manifest::read(store, &folder).await?;
            // A segment that was found again after a loss of metadata may serve only a part of its objects.
            manifest.chunks.retain(|it| it.offsets.start < end);
            (manifest.chunks.iter_mut()).for_each(|it| it.offsets.end = it.offsets.end.min(end));
            let aborted = manifest.read_aborted(store, &folder).await?;
            Ok(Some(Rc::new(SegmentIndex { manifest, aborted })))
        }
    })
}

/// The producers' state at the segment's end.
pub(super) fn producers<E: Environment>(
    partition: &Rc<Partition<E>>,
    segment: &RemoteSegment,
) -> Cached<ProducerState> {
    let key = (&partition.context.remote_cache.snapshots, segment.name);
    cached(partition, key, |partition, _| {
        let folder = folder_of(&partition, segment);
        async move {
            let _memory = partition.context.remote_cache.memory(0).await;
            let store = store_of(&partition)?;
            let manifest = Manifest::read(store, &folder).await?;
            Ok(Some(manifest.read_producers(store, &folder).await?))
        }
    })
}

/// Without a `place` in the cache, the download waits for one.
pub(super) fn chunk<E: Environment>(
    partition: &Rc<Partition<E>>,
    (segment, index, chunk): (&RemoteSegment, &Rc<SegmentIndex>, &Chunk),
    place: Option<Permit>,
) -> Cached<Rc<Log<E::Disk>>> {
    let key = (segment.name.generation, chunk.offsets.end);
    cached(
        partition,
        (&partition.context.remote_cache.chunks, key),
        |partition, entry| {
            let (folder, index, chunk) =
                (folder_of(&partition, segment), index.clone(), chunk.clone());
            async move {
                let (cache, env, size_bytes) = (
                    &partition.context.remote_cache,
                    partition.env(),
                    chunk.size_bytes(),
                );
                entry.place.set(Some(match place {
                    Some(place) => place,
                    None => cache.place(size_bytes).await,
                }));
                let _memory = cache.memory(size_bytes.min(STREAMED_BYTES)).await;
                if entry.is_abandoned(env.steady_ms()) {
                    return Ok(None);
                }
                partition.context.pace(Copying::Download, size_bytes).await;
                let log = download_chunk(&partition, &index, (&folder, &chunk)).await?;
                Ok(Some(Rc::new(log)))
            }
        },
    )
}

async fn download_chunk<E: Environment>(
    partition: &Partition<E>,
    index: &SegmentIndex,
    (folder, chunk): (&str, &Chunk),
) -> Result<Log<E::Disk>, RemoteError> {
    fn uncached(error: impl Display) -> RemoteError {
        RemoteError::Failed(format!("cannot cache it: {error}"))
    }
    let (store, size_bytes) = (store_of(partition)?, chunk.size_bytes() as u64);
    let file = unnamed_file(partition).await.map_err(uncached)?;
    let write = async |position, pieces| {
        let _turn = partition.dir().cache_writes.acquire(1).await;
        file.write_at(position, pieces).await.map_err(uncached)
    };
    (index.manifest.read_chunk(store, (folder, chunk), write)).await?;
    partition.env().record(ReplicaEvent::Downloaded(size_bytes));
    let log = Log::of_chunk(
        (partition.dir().disk.clone(), file, cache_path(partition)),
        (partition.id.topic, partition.config()),
        (size_bytes, chunk.offsets.clone()),
        &index.aborted,
    );
    log.await.map_err(uncached)
}

fn cache_path<E: Environment>(partition: &Partition<E>) -> std::path::PathBuf {
    let name = format!("remote-cache.{}", partition.context.config.index);
    partition.dir().path().join(name)
}

/// Its space is freed when the last response that is sent from it has gone, or the broker has.
async fn unnamed_file<E: Environment>(partition: &Partition<E>) -> std::io::Result<FileOf<E>> {
    let _naming = partition.dir().cache_naming.acquire(1).await;
    let (disk, path) = (&partition.dir().disk, cache_path(partition));
    let file = disk.open(&path, OpenMode::Replace).await?;
    disk.remove_file(&path).await.map(|()| file)
}
