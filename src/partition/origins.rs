//! What a start finds of each replica: its directory, its folder and its checkpoints. It replays the
//! journals, and runs on the first manager.

use std::io;

use foldhash::{HashMap, HashSet};
use tracing::{error, warn};

use super::checkpoint_files::LoadedCheckpoints;
use super::dirs::{homes, monitor};
use super::env::Environment;
use super::folders::{self, Folders, PartitionName};
use super::lifecycle::Origin;
use super::log_dir::{DirState, LogDir};
use super::manager::ReplicaManager;
use super::replay;
use crate::metadata::{ClusterImage, PartitionState};
use crate::protocol::{Offset, PartitionId};
use crate::safety_rule::SafetyRule;
use crate::storage::Checkpoint;
use crate::storage::journal::Replay;
use crate::storage::replica_dirs::{FILE, ReplicaDirs};

#[derive(Clone, Copy)]
pub(super) struct Found {
    pub origin: Origin,
    pub dir: usize,
    /// The directory to which the replica was being moved.
    pub moving_to: Option<usize>,
}

pub(super) type Origins = HashMap<PartitionId, Found>;

struct Replica<'a> {
    id: PartitionId,
    name: PartitionName,
    state: &'a PartitionState,
    dir: usize,
}

/// What has been read from one directory.
struct Loaded<D> {
    checkpoints: LoadedCheckpoints<D>,
    folders: Folders,
}

/// Compares the directories with the replicas that `image` gives this broker.
pub(super) async fn find<E: Environment<Manager = ReplicaManager<E>>>(
    first: &ReplicaManager<E>,
    image: &ClusterImage,
    clean_shutdown: bool,
) -> io::Result<Origins> {
    let (context, mut replicas) = (&first.context, Vec::new());
    for topic in image.topics() {
        let states = (0..).zip(&topic.partitions);
        let local = states.filter(|(_, state)| state.replicas.contains(&context.node_id()));
        replicas.extend(local.map(|(index, state)| Replica {
            id: PartitionId {
                topic: topic.id,
                index,
            },
            name: (topic.name.to_string(), index),
            state,
            dir: 0,
        }));
    }
    let mut loaded = Vec::new();
    for dir in &context.dirs {
        let load = async {
            let checkpoints = first.checkpoints.dirs[dir.index].load(image).await?;
            let folders = folders::scan(context, dir, image).await?;
            Ok(Loaded {
                checkpoints,
                folders,
            })
        };
        loaded.push(unless_failed(first, dir, load).await?);
    }
    if context.config.records_homes {
        find_homes(first, &mut replicas, &loaded).await?;
    }
    let moving_to = |name| {
        let has_future = |it: &Loaded<_>| it.folders.futures.contains(name);
        (loaded.iter()).position(|it| it.as_ref().is_some_and(has_future))
    };
    let found = replicas.iter().map(|Replica { id, name, dir, .. }| {
        // This stands if the directory is offline.
        let origin = Origin::Stored(Checkpoint::default(), Offset(0));
        let (dir, moving_to) = (*dir, moving_to(name));
        (
            *id,
            Found {
                origin,
                dir,
                moving_to,
            },
        )
    });
    let mut origins = Origins::from_iter(found);
    for (dir, loaded) in context.dirs.iter().zip(loaded) {
        let Some(loaded) = loaded else { continue };
        let local = Vec::from_iter(replicas.iter().filter(|it| it.dir == dir.index));
        let recovered = recover(first, dir, loaded, &local, clean_shutdown);
        let recovered = unless_failed(first, dir, recovered).await?;
        for (replica, origin) in local.iter().zip(recovered.into_iter().flatten()) {
            (origins.entry(replica.id)).and_modify(|found| found.origin = origin);
        }
    }
    Ok(origins)
}

/// Does `work` if the directory is online. A failure stops the start only if no other directory is.
async fn unless_failed<E: Environment<Manager = ReplicaManager<E>>, T>(
    first: &ReplicaManager<E>,
    dir: &LogDir<E::Disk>,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<Option<T>> {
    let is_other = |it: &LogDir<_>| it.index != dir.index && it.is_online();
    if dir.is_online() {
        match work.await {
            Ok(done) => return Ok(Some(done)),
            Err(error) if !first.context.dirs.iter().any(is_other) => return Err(error),
            Err(error) => error!("the directory {dir} is offline until the next start: {error}"),
        }
    }
    let since_ms = first.env().steady_ms();
    monitor::set_state(first, dir.index, DirState::Unloaded { since_ms }).await;
    Ok(None)
}

/// Gives each replica its directory, and records that.
async fn find_homes<E: Environment>(
    first: &ReplicaManager<E>,
    replicas: &mut [Replica<'_>],
    loaded: &[Option<Loaded<E::Disk>>],
) -> io::Result<()> {
    let (context, dirs) = (&first.context, &first.context.dirs);
    let file = ReplicaDirs::load(context.env.disk(), &context.config.metadata_dir).await;
    let mut file = file.map_err(io::Error::other)?;
    let assigned = HashSet::from_iter(replicas.iter().map(|it| it.id));
    let unassigned = Vec::from_iter(file.entries().filter(|(id, _)| !assigned.contains(id)));
    unassigned.into_iter().for_each(|(id, _)| file.remove(id));
    let listed = &dirs[..context.config.log_dirs.len()];
    let unloaded = listed.iter().find(|dir| loaded[dir.index].is_none());
    let (mut counts, mut has_changed) = (homes::replica_counts(dirs, &file), false);
    let mut duplicates = Vec::new();
    for replica in replicas {
        let name = &replica.name;
        let has_folder = |it: &Loaded<_>| it.folders.replicas.contains(name);
        let copies = listed
            .iter()
            .filter(|dir| loaded[dir.index].as_ref().is_some_and(has_folder));
        let copies = Vec::from_iter(copies);
        let recorded = file
            .get(replica.id)
            .filter(|_| SafetyRule::RecordedHomes.holds() || copies.is_empty());
        if let Some(id) = recorded {
            // The last of `dirs` stands for all that are no longer in `log.dirs`.
            replica.dir = (listed.iter().position(|it| it.info.id == id)).unwrap_or(listed.len());
            duplicates.extend(
                copies
                    .iter()
                    .any(|it| it.index != replica.dir)
                    .then_some((&*replica, copies)),
            );
            continue;
        }
        let refusal = |problem| {
            let (topic, index) = name;
            io::Error::other(format!(
                "{FILE} does not say where {topic}-{index} is, and {problem}"
            ))
        };
        replica.dir = match (&copies[..], unloaded) {
            (_, Some(dir)) if !file.is_complete => {
                return Err(refusal(format!(
                    "{dir} is offline; mount it, or take it out of log.dirs"
                )));
            }
            ([one, other, ..], _) if SafetyRule::RecordedHomes.holds() => {
                return Err(refusal(format!(
                    "both {one} and {other} have it; move the older one away"
                )));
            }
            ([only, ..], _) => only.index,
            ([], _) => {
                let had_folder = |dir: &usize| first.checkpoints.dirs[*dir].contains(name);
                let former = (0..listed.len()).find(had_folder);
                // Without a whole record, it may have been in a directory that is gone.
                let former = former.or((!file.is_complete).then_some(listed.len()));
                former
                    .or_else(|| homes::choose(first, replica.id, &counts))
                    .unwrap_or(0)
            }
        };
        counts[replica.dir] += 1;
        file.set(replica.id, dirs[replica.dir].info.id);
        has_changed = true;
    }
    match file.commit().await {
        Err(error) if has_changed || !error.is_disk_full() => return Err(io::Error::other(error)),
        Err(_) => duplicates.clear(),
        Ok(()) => {}
    }
    *first.homes.file.lock().await = Some(file);
    for (replica, copies) in duplicates {
        release_other_copies(first, replica, &copies).await;
    }
    Ok(())
}

/// A folder outside the replica's directory is from before a move or a rebuild.
async fn release_other_copies<E: Environment>(
    first: &ReplicaManager<E>,
    Replica {
        name: (topic, index),
        state,
        dir: home,
        ..
    }: &Replica<'_>,
    copies: &[&LogDir<E::Disk>],
) {
    let is_at_home = copies.iter().any(|dir| dir.index == *home);
    let name = (topic.clone(), *index);
    let reached = |dir: usize| {
        first.checkpoints.dirs[dir]
            .get(&name, false)
            .0
            .recovery_point
    };
    let is_in_sync = state.in_isr_or_elr(first.context.node_id());
    for dir in copies.iter().filter(|dir| dir.index != *home) {
        let may_delete = is_in_sync && reached(*home) >= reached(dir.index);
        if !is_at_home {
            warn!(
                "{topic}-{index} in {dir} is not used, since the replica was last in another \
                 directory. If it was moved by hand, stop the broker and remove the file {FILE}"
            );
        } else if let Err(error) =
            folders::release(first.env(), dir, topic, *index, may_delete).await
        {
            warn!("cannot clear away an outdated copy of {topic}-{index} in {dir}: {error}");
        }
    }
}

/// Replays the directory's journals, and gives the origin of each of its replicas.
async fn recover<E: Environment>(
    first: &ReplicaManager<E>,
    dir: &LogDir<E::Disk>,
    Loaded {
        checkpoints: loaded,
        folders,
    }: Loaded<E::Disk>,
    replicas: &[&Replica<'_>],
    clean_shutdown: bool,
) -> io::Result<Vec<Origin>> {
    let (checkpoints, context) = (&first.checkpoints.dirs[dir.index], &first.context);
    let (image, node) = (context.image(), context.node_id());
    let has_journal = Replay::has_journal(&dir.disk, dir.path()).await;
    let mut replayed = None;
    if !clean_shutdown || has_journal.map_err(io::Error::other)? {
        let names = replicas.iter().map(|it| (it.id, it.name.0.as_str()));
        let replay = replay::replay_all(dir.disk.clone(), dir.path(), names).await;
        (replayed
            .insert(replay.map_err(io::Error::other)?)
            .durable_ends())
        .for_each(|(id, end)| checkpoints.raise_recovery_point(&image, id, end));
    }
    let (mut origins, mut in_use) = (Vec::new(), HashSet::default());
    for Replica { name, state, .. } in replicas {
        let (checkpoint, high_watermark) = checkpoints.get(name, clean_shutdown);
        let had_folder = checkpoints.contains(name) || loaded.is_missing;
        origins.push(if folders.replicas.contains(name) {
            in_use.insert(name);
            Origin::Stored(checkpoint, high_watermark)
        } else if !had_folder && state.in_isr_or_elr(node) {
            Origin::Missing
        } else if state.isr.iter().any(|other| *other != node) {
            Origin::Lost(Checkpoint::default(), Offset(0))
        } else {
            // The checkpoints are all that is left of it.
            checkpoints.insert_if_absent(name);
            in_use.insert(name);
            Origin::Lost(checkpoint, high_watermark)
        });
    }
    let unused = checkpoints
        .names()
        .into_iter()
        .filter(|name| !in_use.contains(name));
    unused.for_each(|name| checkpoints.remove(&name));
    checkpoints.finish_loading(loaded).await;
    if let Some(replay) = replayed {
        replay::finish(context, replay).await;
    }
    Ok(origins)
}
