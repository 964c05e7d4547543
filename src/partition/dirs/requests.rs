//! The directories as admin requests and the metrics see them.

use std::path::PathBuf;

use crate::partition::env::Environment;
use crate::partition::log_dir::Destination;
use crate::partition::manager::ReplicaManager;
use crate::partition::state::Partition;
use crate::protocol::{ErrorCode, PartitionId};
use crate::runtime::{Disk, DiskSpace};

/// One of `log.dirs`.
pub struct DirStatus {
    pub path: PathBuf,
    pub is_online: bool,
    pub is_cordoned: bool,
}

/// In the order of `log.dirs`, which gives each directory its index.
pub fn describe_dirs<E: Environment>(manager: &ReplicaManager<E>) -> Vec<DirStatus> {
    let (context, image) = (&manager.context, manager.context.image());
    let listed = context.dirs.iter().take(context.config.log_dirs.len());
    let status = listed.map(|dir| DirStatus {
        path: dir.path().into(),
        is_online: dir.is_online(),
        is_cordoned: image.local().is_cordoned(dir.path()),
    });
    status.collect()
}

/// `None` if the directory is offline.
pub async fn measure_dir<E: Environment>(
    manager: &ReplicaManager<E>,
    index: usize,
) -> Option<DiskSpace> {
    let dir = Some(&manager.context.dirs[index]).filter(|dir| dir.is_online())?;
    dir.disk.space(dir.path()).await.ok()
}

/// What the last probe of each of several directories has measured. Ask the first manager.
pub fn probed_space<E: Environment>(first: &ReplicaManager<E>, index: usize) -> Option<DiskSpace> {
    first.homes.space[index].get()
}

/// The index of the replica's directory.
pub fn dir_of<E: Environment>(partition: &Partition<E>) -> Option<usize> {
    partition.location.dir.get()
}

/// The bytes and the offsets that the log spans, unless it is offline. While it is closed for a move,
/// both are as near as is known.
pub fn size_of_log<E: Environment>(partition: &Partition<E>) -> Option<(u64, i64)> {
    let location = &partition.location;
    match partition.log() {
        Ok(log) => Some((log.size_bytes(), log.log_end().0 - log.log_start().0)),
        Err(_) => (location.is_switch_due.get()).then(|| (location.copied_bytes.get(), 0)),
    }
}

/// The directory to which the replica has been asked to move, and the bytes that it has there.
pub fn future_of<E: Environment>(partition: &Partition<E>) -> Option<(usize, u64)> {
    match partition.location.destination()? {
        Destination::Dir(dir) if Some(dir) != dir_of(partition) => {
            Some((dir, partition.location.copied_bytes.get()))
        }
        _ => None,
    }
}

/// Starts to move the replica to the directory with this index, in place of any earlier move.
pub fn move_replica<E: Environment>(partition: &Partition<E>, dir: usize) -> Result<(), ErrorCode> {
    if dir_of(partition).is_some() && !partition.dir().is_online() {
        return Err(ErrorCode::KafkaStorageError);
    }
    (partition.location).set_destination(Some(Destination::Dir(dir)));
    Ok(())
}

/// Chooses the directory for a replica that this broker has yet to be given. Call it on the first
/// manager. A restart forgets the choice.
pub fn prefer_dir<E: Environment>(first: &ReplicaManager<E>, id: PartitionId, dir: usize) {
    let (image, preferred) = (
        first.context.image(),
        &mut *first.homes.preferred.borrow_mut(),
    );
    if preferred.len() == preferred.capacity() {
        preferred.retain(|id, _| image.partition(*id).is_some());
    }
    preferred.insert(id, dir);
}
