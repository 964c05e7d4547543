//! The partition folders in the data directory. One is deleted only if the metadata records its
//! topic's deletion, or has the partition on other brokers. Any other that the metadata does not know
//! is renamed and kept.

use std::io;
use std::path::{Path, PathBuf};

use foldhash::HashSet;
use tracing::warn;

use crate::metadata::ClusterImage;
use crate::protocol::{NodeId, PartitionId};
use crate::runtime::{self, Disk, RingDisk};
use crate::storage::folder::{self, FolderName};

/// Clears away the folders that `image` has no use for, and returns the topic and index of the rest.
pub async fn survey(
    data_dir: &Path,
    image: &ClusterImage,
    node: NodeId,
) -> io::Result<HashSet<(String, i32)>> {
    let mut known = HashSet::default();
    for entry in RingDisk.list_dir(data_dir).await? {
        let path = data_dir.join(&entry.name);
        let (name, index) = match FolderName::parse(&entry.name) {
            _ if !entry.is_dir => continue,
            FolderName::Partition { topic, index } => (topic, index),
            FolderName::Deleted => {
                remove_in_background(path);
                continue;
            }
            _ => continue,
        };
        // Where the id cannot be read, opening the log finds out why.
        let topic = image.topic(name);
        let id = match topic {
            Some(topic) => folder::read_owner(&RingDisk, &path, topic.id).await,
            None => folder::read_topic_id(&RingDisk, &path).await,
        };
        let id = id.ok().flatten();
        let topic = topic.filter(|topic| id.is_none_or(|id| id == topic.id));
        let state = topic.and_then(|topic| topic.partitions.get(index as usize));
        if state.is_some_and(|state| state.replicas.contains(&node)) {
            known.insert((name.to_owned(), index));
        } else {
            let id = id.map(|topic| PartitionId { topic, index });
            let released = id.is_some_and(|id| is_released(image, id, node));
            clear_away(data_dir, name, index, released).await?;
        }
    }
    Ok(known)
}

/// Whether the metadata says that `node` is to have this partition's records no longer.
pub fn is_released(image: &ClusterImage, id: PartitionId, node: NodeId) -> bool {
    let state = image.partition(id).map(|(_, state)| state);
    image.was_deleted(id.topic) || state.is_some_and(|state| !state.replicas.contains(&node))
}

/// Frees the name of a damaged log, whose bytes are kept.
pub async fn set_aside_damaged(data_dir: &Path, topic: &str, index: i32) -> io::Result<()> {
    let (name, new_name) = (
        folder::partition_name(topic, index),
        folder::stray_name(topic, index),
    );
    match RingDisk
        .rename(&data_dir.join(&name), &data_dir.join(&new_name))
        .await
    {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        Err(error) => return Err(error),
        Ok(()) => {
            warn!("{name} starts afresh; the damaged log is kept as {new_name}")
        }
    }
    RingDisk.sync_dir(data_dir).await
}

/// Frees a folder's name for good, and then deletes the folder if it is to be `deleted`.
pub async fn clear_away(data_dir: &Path, topic: &str, index: i32, deleted: bool) -> io::Result<()> {
    let name = &folder::partition_name(topic, index);
    let new_name = match deleted {
        true => folder::deleted_name(topic, index),
        false => folder::stray_name(topic, index),
    };
    let new_path = data_dir.join(&new_name);
    match RingDisk.rename(&data_dir.join(name), &new_path).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        // A full disk may have no room for the longer name, and deleting is how room is made.
        Err(_) if deleted => RingDisk.remove_dir_all(&data_dir.join(name)).await?,
        Err(error) => return Err(error),
        Ok(()) if deleted => remove_in_background(new_path),
        Ok(()) => warn!("the metadata does not know the folder {name}; it is kept as {new_name}"),
    }
    RingDisk.sync_dir(data_dir).await
}

fn remove_in_background(path: PathBuf) {
    runtime::spawn_background(async move {
        if let Err(error) = RingDisk.remove_dir_all(&path).await {
            warn!(
                "cannot delete {} until the next start: {error}",
                path.display()
            );
        }
    });
}
