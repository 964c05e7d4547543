//! The partition folders in the data directory. One is deleted only if the metadata records its
//! topic's deletion. Any other that the metadata does not know is renamed and kept.

use std::io;
use std::path::{Path, PathBuf};

use foldhash::HashSet;
use tracing::warn;

use crate::metadata::ClusterImage;
use crate::runtime::{self, Disk, RingDisk};
use crate::storage::folder::{self, FolderName};

/// Clears away the folders that `image` has no use for, and returns the topic and index of the rest.
pub async fn survey(data_dir: &Path, image: &ClusterImage) -> io::Result<HashSet<(String, i32)>> {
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
        let id = folder::read_topic_id(&RingDisk, &path).await.ok().flatten();
        let topic = image
            .topic(name)
            .filter(|topic| id.is_none_or(|id| id == topic.id));
        if topic.is_some_and(|topic| (index as usize) < topic.partitions.len()) {
            known.insert((name.to_owned(), index));
        } else {
            clear_away(
                data_dir,
                name,
                index,
                id.is_some_and(|id| image.was_deleted(id)),
            )
            .await?;
        }
    }
    Ok(known)
}

/// Frees a folder's name for good, and then deletes the folder if its topic was `deleted`.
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
