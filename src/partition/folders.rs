//! The partition folders in a data directory. One is deleted only if the metadata records its
//! topic's deletion, or has the partition on other brokers. Any other that the metadata does not know
//! is renamed and kept.

use std::io;
use std::path::PathBuf;

use foldhash::HashSet;
use tracing::warn;

use super::context::Context;
use super::env::Environment;
use super::log_dir::{DirState, LeftFolder, LogDir};
use crate::metadata::ClusterImage;
use crate::protocol::{NodeId, Offset, PartitionId};
use crate::runtime::Disk;
use crate::storage::folder::{self, FolderName};

/// A topic's name and a partition's index, by which folders and checkpoint files know a partition.
pub(super) type PartitionName = (String, i32);

/// The folders in one directory of the replicas that this broker should have.
#[derive(Default)]
pub(super) struct Folders {
    pub replicas: HashSet<PartitionName>,
    /// Unfinished copies from other directories. They are deleted, and their moves begin again.
    pub futures: HashSet<PartitionName>,
}

/// Releases the folders that `image` has no use for, and returns the names of the rest.
pub(super) async fn scan<E: Environment>(
    context: &Context<E>,
    dir: &LogDir<E::Disk>,
    image: &ClusterImage,
) -> io::Result<Folders> {
    let (disk, data_dir, node) = (&dir.disk, dir.path(), context.node_id());
    let mut known = Folders::default();
    for entry in disk.list_dir(data_dir).await? {
        let path = data_dir.join(&entry.name);
        let (name, index) = match FolderName::parse(&entry.name) {
            _ if !entry.is_dir => continue,
            FolderName::Partition { topic, index } => (topic, index),
            FolderName::Future { topic, index } => {
                known.futures.insert((topic.to_owned(), index));
                remove_in_background(&context.env, dir, path);
                continue;
            }
            FolderName::Deleted => {
                remove_in_background(&context.env, dir, path);
                continue;
            }
            _ => continue,
        };
        // If the topic id cannot be read, opening the log finds out why.
        let topic = image.topic(name);
        let id = match topic {
            Some(topic) => folder::read_owner(disk, &path, topic.id).await,
            None => folder::read_topic_id(disk, &path).await,
        };
        let id = id.ok().flatten();
        let topic = topic.filter(|topic| id.is_none_or(|id| id == topic.id));
        let state = topic.and_then(|topic| topic.partitions.get(index as usize));
        if state.is_some_and(|state| state.replicas.contains(&node)) {
            known.replicas.insert((name.to_owned(), index));
        } else {
            let id = id.map(|topic| PartitionId { topic, index });
            let may_delete = id.is_some_and(|id| may_delete(image, id, node));
            release(&context.env, dir, name, index, may_delete).await?;
        }
    }
    Ok(known)
}

/// Whether the metadata says that `node` is no longer to have this partition's records.
pub(super) fn may_delete(image: &ClusterImage, id: PartitionId, node: NodeId) -> bool {
    let state = image.partition(id).map(|(_, state)| state);
    image.was_deleted(id.topic) || state.is_some_and(|state| !state.replicas.contains(&node))
}

/// Frees the name of a damaged log, and keeps its bytes in a stray folder.
pub(super) async fn set_aside_damaged<D: Disk>(
    dir: &LogDir<D>,
    topic: &str,
    index: i32,
) -> io::Result<()> {
    let (disk, data_dir) = (&dir.disk, dir.path());
    let name = folder::partition_name(topic, index);
    let new_name = folder::stray_name(topic, index);
    match (disk.rename(&data_dir.join(&name), &data_dir.join(&new_name))).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        Err(error) => return Err(error),
        Ok(()) => warn!("{name} starts afresh; the damaged log is kept as {new_name}"),
    }
    disk.sync_dir(data_dir).await
}

/// Durably frees a folder's name. With `delete` the folder is then removed, and otherwise kept.
pub(super) async fn release<E: Environment>(
    env: &E,
    dir: &LogDir<E::Disk>,
    topic: &str,
    index: i32,
    delete: bool,
) -> io::Result<()> {
    let (disk, data_dir) = (&dir.disk, dir.path());
    let name = &folder::partition_name(topic, index);
    let new_name = match delete {
        true => folder::deleted_name(topic, index),
        false => folder::stray_name(topic, index),
    };
    let new_path = data_dir.join(&new_name);
    match disk.rename(&data_dir.join(name), &new_path).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        // A full disk may have no room for the longer name, and deleting is how room is made.
        Err(_) if delete => disk.remove_dir_all(&data_dir.join(name)).await?,
        Err(error) => return Err(error),
        Ok(()) if delete => remove_in_background(env, dir, new_path),
        Ok(()) => {
            warn!("the folder {name} in {dir} is no current replica; it is kept as {new_name}")
        }
    }
    disk.sync_dir(data_dir).await
}

/// Releases the folder of a replica that has left the directory. If that is offline, the folder is
/// released before it comes back.
pub(super) async fn release_or_defer<E: Environment>(
    env: &E,
    dir: &LogDir<E::Disk>,
    left: LeftFolder,
) {
    let LeftFolder {
        topic,
        id,
        may_delete,
        ..
    } = &left;
    if dir.is_online() {
        dir.journal.synced_offsets.forget(*id).await;
        match release(env, dir, topic, id.index, *may_delete).await {
            Ok(()) => return,
            Err(error) => warn!("cannot clear away the folder {topic}-{}: {error}", id.index),
        }
    }
    if matches!(dir.state.get(), DirState::Offline { .. }) {
        dir.left_folders.borrow_mut().push(left);
    }
}

/// `reached` gives the high watermark of a replica that is in sync.
pub(super) async fn release_left<E: Environment>(
    env: &E,
    dir: &LogDir<E::Disk>,
    reached: impl Fn(PartitionId) -> Option<Offset>,
) -> io::Result<()> {
    let next = || dir.left_folders.borrow_mut().pop();
    while let Some(left) = next() {
        dir.journal.synced_offsets.forget(left.id).await;
        let may_delete = left.may_delete || reached(left.id) >= Some(left.high_watermark);
        let released = release(env, dir, &left.topic, left.id.index, may_delete).await;
        released.inspect_err(|_| dir.left_folders.borrow_mut().push(left))?;
    }
    Ok(())
}

pub(super) fn remove_in_background<E: Environment>(env: &E, dir: &LogDir<E::Disk>, path: PathBuf) {
    let disk = dir.disk.clone();
    env.spawn_background(async move {
        if let Err(error) = disk.remove_dir_all(&path).await
            && error.kind() != io::ErrorKind::NotFound
        {
            let path = path.display();
            warn!("cannot delete {path} until the next start: {error}");
        }
    });
}
