//! Moves a replica from one manager to another, and fails no request. It runs on the first manager.
//!
//! 1. Every manager holds back the replica's new writes, and the source answers the earlier ones.
//! 2. The same happens with fetches.
//! 3. The source closes the log as a clean shutdown does, so its journal has nothing to replay.
//! 4. The target opens the log, and goes on with the source's replication and verification state.
//! 5. The requests that were held go to the target.
//!
//! The folder stays where it is and the owner is not stored, so a crash at any point finds a log that
//! is open or cleanly closed. If one of the first three steps fails, the replica stays with the source.

use std::future::pending;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::FutureExt;
use tracing::info;

use super::env::{Environment, Managers, ReplicaEvent};
use super::lifecycle::{Lifecycle, Origin};
use super::manager::ReplicaManager;
use super::move_gate::RequestKind;
use super::state::Partition;
use super::traffic::TrafficMeter;
use super::verification::VerificationState;
use super::{flush, task};
use crate::metadata::{Topic, is_internal};
use crate::protocol::PartitionId;
use crate::replication::SavedRole;
use crate::runtime::oneshot;

/// How long the source waits for the requests in progress, before the move is called off.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How long a move may keep new metadata from being applied.
const MAX_METADATA_DELAY: Duration = Duration::from_millis(100);
/// If a disk hangs, the held requests go on after this, and get the errors of a closed log.
const MAX_HOLD: Duration = Duration::from_secs(5);

/// What the target needs of a closed replica.
#[derive(Clone)]
struct ClosedReplica {
    topic: Arc<Topic>,
    dir: Option<usize>,
    origin: Origin,
    role: Box<SavedRole>,
    verification: VerificationState,
    has_follower_readers: bool,
    traffic: TrafficMeter,
}

/// Moves the replica to the manager with the index `target`. False if it stays where it is.
pub async fn move_to_manager<E>(first: &ReplicaManager<E>, id: PartitionId, target: usize) -> bool
where
    E: Environment<Manager = ReplicaManager<E>>,
{
    let env = first.env();
    let Some(_only_move) = first.progress.handover.try_acquire(1) else {
        return false;
    };
    let prepared = env.call_managers(Managers::OwnerOf(id), move |it| prepare(it, id, target));
    let Some((source, name)) = prepared.await.pop().flatten() else {
        return false;
    };
    let (began, hold_expires) = (env.instant(), async {
        env.sleep(MAX_HOLD).await;
        release_requests(env).await;
        pending().await
    });
    let has_moved = (hand_over(first, id, source, target).or(hold_expires)).await;
    release_requests(env).await;
    let Some(dir) = has_moved else {
        env.record(ReplicaEvent::ShardMoveCalledOff);
        return false;
    };
    let held = env.instant() - began;
    info!("{name} has moved from shard {source} to shard {target} in {held:.1?}");
    env.record(ReplicaEvent::MovedToShard);
    // The target has recorded the synced offset. A slot that stayed with the source would outlive the
    // folder, and make the next one of this replica look damaged.
    on_manager(env, target, move |it| async move {
        it.context.dirs[dir].journal.synced_offsets.sync().await;
    })
    .await;
    on_manager(env, source, move |it| async move {
        it.context.dirs[dir].journal.synced_offsets.forget(id).await;
    })
    .await;
    true
}

/// Whether the replica is healthy, and has no state that a move would lose: a coordinator, a share
/// group's locks, a compaction or a copy to another directory.
pub fn can_move<E: Environment>(manager: &ReplicaManager<E>, id: PartitionId) -> bool {
    let Some(partition) = manager.partition(id) else {
        return false;
    };
    let is_settled = match &*partition.lifecycle() {
        Lifecycle::Online(open) => !open.log.is_under_maintenance() && !open.log.has_lost_tail(),
        _ => false,
    };
    let mut dirs = manager.context.dirs.iter();
    is_settled
        && partition.is_in_isr()
        && !partition.is_stopping()
        && !partition.damage.is_being_mended.get()
        && !is_internal(&partition.topic)
        && !manager.shares.has_any_of(id)
        && partition.location.destination().is_none()
        && dirs.all(|dir| dir.left_folders.borrow().iter().all(|it| it.id != id))
}

async fn on_manager<E: Environment, T: Send + 'static, F: Future<Output = T> + 'static>(
    env: &E,
    index: usize,
    work: impl FnOnce(Rc<E::Manager>) -> F + Clone + Send + 'static,
) -> T {
    env.call_managers(Managers::At(index), work).await.remove(0)
}

/// Fsyncs the log while it is still served, so that closing it takes little time. Gives the source's
/// index and the replica's name.
async fn prepare<E: Environment>(
    source: Rc<ReplicaManager<E>>,
    id: PartitionId,
    target: usize,
) -> Option<(usize, String)> {
    let index = source.context.config.index;
    let partition = (source.partition(id)).filter(|_| index != target && can_move(&source, id))?;
    flush::sync_on_request(&partition).await.ok()?;
    Some((index, partition.to_string()))
}

/// Gives the index of the replica's directory, once the target has tried to open the log.
async fn hand_over<E: Environment<Manager = ReplicaManager<E>>>(
    first: &ReplicaManager<E>,
    id: PartitionId,
    source: usize,
    target: usize,
) -> Option<usize> {
    let (env, metadata_lock) = (first.env(), &first.progress.lock);
    hold_requests(env, id, RequestKind::Other, source).await;
    on_manager(env, source, move |it| drain(it, id)).await?;
    // Applying an image can take long, so the log is closed only if none is being applied.
    let is_idle = first.progress.unfinished.borrow().is_empty();
    let mut lock = Some(metadata_lock.try_acquire(1).filter(|_| is_idle)?);
    let closed = async {
        hold_requests(env, id, RequestKind::Fetch, source).await;
        on_manager(env, source, move |it| drain_and_close(it, id)).await
    };
    let lock_expires = async {
        env.sleep(MAX_METADATA_DELAY).await;
        // A lone broker has no election to delay.
        lock.take_if(|_| !first.broker_config().is_alone());
        pending().await
    };
    closed.or(lock_expires).await?;
    let lock = match lock {
        Some(lock) => lock,
        None => metadata_lock.acquire(1).await,
    };
    let take = move |it: Rc<ReplicaManager<E>>| async move { take_closed(&it, id) };
    let closed = on_manager(env, source, take).await?;
    let dir = closed.dir;
    on_manager(env, target, move |it| async move { adopt(&it, id, closed) }).await;
    let placement = env.place_on(id, target);
    let publish = move |it: Rc<ReplicaManager<E>>| async move { it.env().publish(placement) };
    env.call_managers(Managers::All, publish).await;
    drop(lock);
    on_manager(env, target, move |it| async move {
        if let Some(partition) = it.partition(id) {
            partition.wait_until_loaded().await;
        }
    })
    .await;
    dir
}

/// Returns once the source has got every request of this kind that was sent before the hold.
async fn hold_requests<E>(env: &E, id: PartitionId, kind: RequestKind, source: usize)
where
    E: Environment<Manager = ReplicaManager<E>>,
{
    let hold = move |manager: Rc<ReplicaManager<E>>| async move {
        manager.gate.hold(Some((id, kind)));
        // One manager's messages to another arrive in order.
        on_manager(manager.env(), source, |_| async {}).await;
    };
    env.call_managers(Managers::All, hold).await;
}

async fn release_requests<E: Environment<Manager = ReplicaManager<E>>>(env: &E) {
    let release = |manager: Rc<ReplicaManager<E>>| async move { manager.gate.hold(None) };
    env.call_managers(Managers::All, release).await;
}

/// Waits for the requests in progress. `None` if they take too long, or the replica can no longer move.
async fn drain<E: Environment>(source: Rc<ReplicaManager<E>>, id: PartitionId) -> Option<()> {
    let (env, partition) = (source.env(), source.partition(id)?);
    let drained = async {
        source.gate.earlier_requests_ended().await;
        while partition.open_log().ok()?.has_unanswered_requests() {
            env.sleep(DRAIN_POLL_INTERVAL).await;
        }
        can_move(&source, id).then_some(())
    };
    let timed_out = async {
        env.sleep(DRAIN_TIMEOUT).await;
        None
    };
    drained.or(timed_out).await
}

/// The stopped replica stays in the source's map, where it still gets new metadata.
async fn drain_and_close<E: Environment>(
    source: Rc<ReplicaManager<E>>,
    id: PartitionId,
) -> Option<()> {
    drain(source.clone(), id).await?;
    let partition = source.partition(id)?;
    partition.is_handover_due.set(true);
    partition.location.is_switch_due.set(true);
    partition.has_work.notify();
    let is_stopped = || matches!(*partition.lifecycle(), Lifecycle::Stopped(_));
    let has_ended = || is_stopped() || !partition.is_handover_due.get();
    partition.changed.wait_until(has_ended).await;
    partition.is_handover_due.get().then_some(())
}

/// `None` if the metadata has taken the replica from this broker meanwhile.
fn take_closed<E: Environment>(
    source: &ReplicaManager<E>,
    id: PartitionId,
) -> Option<ClosedReplica> {
    let partition = source.partition(id)?;
    let role = partition.saved_role.take()?;
    source.partitions.borrow_mut().remove(&id);
    Some(ClosedReplica {
        topic: partition.topic_metadata(),
        dir: partition.location.dir.get(),
        origin: Origin::Stored(partition.checkpoint(), partition.high_watermark()),
        role,
        verification: partition.verification.take(),
        has_follower_readers: partition.has_follower_readers.get(),
        traffic: partition.traffic.clone(),
    })
}

fn adopt<E: Environment>(target: &ReplicaManager<E>, id: PartitionId, closed: ClosedReplica) {
    let mut partition = Partition::new(target.context.clone(), &closed.topic, id);
    partition.traffic = closed.traffic;
    let partition = Rc::new(partition);
    partition.location.dir.set(closed.dir);
    partition.saved_role.replace(Some(closed.role));
    partition.verification.replace(closed.verification);
    (partition.has_follower_readers).set(closed.has_follower_readers);
    let (allow_open, folder_is_free) = oneshot();
    allow_open.send(());
    task::spawn(&partition, closed.origin, folder_is_free);
    target.partitions.borrow_mut().insert(id, partition);
}
