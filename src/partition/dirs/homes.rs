//! Gives replicas their directories, and records them. It runs on the first manager.

use std::rc::Rc;

use tracing::error;

use crate::log_throttle::warn_throttled;
use crate::partition::context::HomeRequest;
use crate::partition::env::{Environment, Managers};
use crate::partition::folders;
use crate::partition::log_dir::LogDir;
use crate::partition::manager::ReplicaManager;
use crate::protocol::PartitionId;
use crate::runtime::Disk;
use crate::storage::replica_dirs::ReplicaDirs;

/// Passes the requests of one manager's replicas on to the first manager.
pub(in crate::partition) async fn forward_requests<E>(manager: Rc<ReplicaManager<E>>)
where
    E: Environment<Manager = ReplicaManager<E>>,
{
    loop {
        let queued = manager.context.queues.homes.take().await;
        let (requests, replies): (Vec<_>, Vec<_>) = queued.into_iter().unzip();
        let work = move |first: Rc<ReplicaManager<E>>| async move { serve(&first, requests).await };
        let answers = manager.env().call_managers(Managers::First, work).await;
        for (reply, dir) in replies.into_iter().zip(answers.concat()) {
            reply.send(dir);
        }
    }
}

/// Gives the directory that is now on record for each replica, unless that has failed.
async fn serve<E: Environment>(
    first: &ReplicaManager<E>,
    requests: Vec<HomeRequest>,
) -> Vec<Option<usize>> {
    let (dirs, mut answers) = (&first.context.dirs, Vec::new());
    let mut file = first.homes.file.lock().await;
    let file = file.as_mut().expect("the start loads it");
    let mut counts = match requests.iter().any(|it| it.moved_to.is_none()) {
        true => replica_counts(dirs, file),
        false => vec![0; dirs.len()],
    };
    for request in requests {
        let dir = match request.moved_to {
            None => prepare(first, &request, &counts).await,
            moved_to => moved_to,
        };
        if let Some(dir) = dir {
            counts[dir] += 1;
            file.set(request.id, dirs[dir].info.id);
        }
        answers.push(dir);
    }
    if let Err(error) = file.commit().await {
        error!("cannot record which directories have the replicas: {error}");
        answers.fill(None);
    }
    answers
}

pub(in crate::partition) fn replica_counts<D: Disk>(
    dirs: &[LogDir<D>],
    file: &ReplicaDirs<D>,
) -> Vec<usize> {
    let count = |dir: &LogDir<D>| file.entries().filter(|it| it.1 == dir.info.id).count();
    dirs.iter().map(count).collect()
}

/// Chooses a directory for a new log. A folder of that name there would be taken for the replica.
async fn prepare<E: Environment>(
    first: &ReplicaManager<E>,
    HomeRequest { id, topic, .. }: &HomeRequest,
    counts: &[usize],
) -> Option<usize> {
    let dir = &first.context.dirs[choose(first, *id, counts)?];
    let released = folders::release(first.env(), dir, topic, id.index, false).await;
    if let Err(error) = released {
        warn_throttled!("cannot put a replica in {dir}: {error}");
        return None;
    }
    first.homes.preferred.borrow_mut().remove(id);
    Some(dir.index)
}

/// The online directory that was asked for, or else the one with the fewest replicas. One that is
/// cordoned or full is the last choice.
pub(in crate::partition) fn choose<E: Environment>(
    first: &ReplicaManager<E>,
    id: PartitionId,
    counts: &[usize],
) -> Option<usize> {
    let (image, homes) = (first.context.image(), &first.homes);
    let preferred = homes.preferred.borrow().get(&id).copied();
    let rank = |dir: &&LogDir<E::Disk>| {
        let is_full = homes.space[dir.index]
            .get()
            .is_some_and(|it| !it.has_room_for(0));
        let is_cordoned = image.local().is_cordoned(dir.path());
        (
            Some(dir.index) != preferred,
            is_cordoned,
            is_full,
            counts[dir.index],
        )
    };
    let online = first.context.dirs.iter().filter(|dir| dir.is_online());
    online.min_by_key(rank).map(|dir| dir.index)
}

/// Call for replicas that this broker no longer has. The next commit writes the change.
pub(in crate::partition) async fn forget<E: Environment>(
    first: &ReplicaManager<E>,
    ids: impl Iterator<Item = PartitionId>,
) {
    if let Some(file) = &mut *first.homes.file.lock().await {
        ids.for_each(|id| file.remove(id));
    }
}
