//! Shows the ledger what a `read_committed` consumer, or one that fetches offsets, would get.

use hayase::coordinator::Now;
use hayase::coordinator::group::{GroupCoordinator, OffsetQuery};
use hayase::coordinator::transaction::{TransactionCoordinator, TransactionState};
use hayase::partition::HostedCoordinator;
use hayase::protocol::batch::{Batches, Marker};
use hayase::protocol::{ErrorCode, Offset};
use hayase::runtime::DiskFile;
use hayase::storage::Log;
use hayase::storage::sim::SimDisk;
use kafka_protocol::messages::TopicName;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopics;

use super::{DATA, GROUP, NOTES, OFFSETS, OffsetState, TRANSACTIONS};
use crate::executor::poll_once;
use crate::node::Node;
use crate::oracle::Checked;
use crate::plan::Load;
use crate::progress::Step;
use crate::quorum::partition_id;
use crate::records::{self, Value};
use crate::sim::{Sim, trace};

/// Calls `look` on the node's coordinator, if that would answer a request now.
fn inspect<C: HostedCoordinator, T>(
    node: &Node,
    partition: usize,
    look: impl FnOnce(&mut C, Now<'_>) -> T,
) -> Option<T> {
    let id = partition_id(partition);
    let host = node
        .process
        .as_ref()?
        .manager(id)?
        .coordinator::<C>(id)
        .ok()?;
    poll_once(host.when_loaded(look))?.ok()
}

fn generation<C: HostedCoordinator>(node: &Node, partition: usize) -> Option<u64> {
    let id = partition_id(partition);
    Some(
        node.process
            .as_ref()?
            .manager(id)?
            .coordinator::<C>(id)
            .ok()?
            .generation(),
    )
}

/// Audits a coordinator that has just been loaded.
pub fn after_load(sim: &mut Sim, node: &mut Node) -> Checked {
    if sim.plan.load != Load::Coordinators {
        return Ok(());
    }
    let generations = [
        (
            TRANSACTIONS,
            generation::<TransactionCoordinator>(node, TRANSACTIONS),
        ),
        (OFFSETS, generation::<GroupCoordinator>(node, OFFSETS)),
    ];
    for (partition, generation) in generations {
        let generation = generation.unwrap_or(0);
        if std::mem::replace(&mut node.observers[partition].generation, generation) < generation {
            trace!(
                sim,
                "n{} has loaded the coordinator of t-{partition}", node.id
            );
            sim.progress.note(Step::CoordinatorLoaded);
            audit(sim, node, partition)?;
        }
    }
    Ok(())
}

/// Whether no transaction is open in the partition, as far as this replica knows.
pub fn is_settled(sim: &Sim, node: &Node, partition: usize) -> bool {
    let Some((replica, log)) =
        (node.replica(partition)).and_then(|it| Some((it.clone(), it.log().ok()?)))
    else {
        return true;
    };
    let has_ended = |state| {
        use TransactionState::{CompleteAbort, CompleteCommit, Empty};
        matches!(state, Empty | CompleteCommit | CompleteAbort)
    };
    let all_have_ended =
        |it: &mut TransactionCoordinator, _: Now<'_>| it.list().all(|(_, it)| has_ended(it.state));
    replica.last_stable_offset(&log) == log.log_end()
        && match partition {
            _ if replica.leader_log().is_err() => true,
            TRANSACTIONS => inspect(node, partition, all_have_ended) == Some(true),
            OFFSETS => {
                offset_states(sim, node).is_some_and(|it| !it.contains(&OffsetState::Pending))
            }
            _ => true,
        }
}

/// A stale leader may show less than is committed, but never more.
pub fn audit(sim: &mut Sim, node: &Node, partition: usize) -> Checked {
    let Some(replica) = node.replica(partition) else {
        return Ok(());
    };
    let history = &mut sim.oracle.partitions[partition];
    let is_current = replica.leader_log().is_ok() && history.is_current(replica.leader_epoch());
    if DATA.contains(&partition) && !history.mirror(node.id).is_damaged {
        let is_settled = (is_current || sim.is_at_rest) && is_settled(sim, node, partition);
        let read = |log: &Log<_>| read_committed(log, replica.last_stable_offset(log));
        if let Some(shown) =
            (replica.log().ok()).and_then(|log| node.machine.disk.observe(|| read(&log)))
        {
            return sim
                .oracle
                .ledger
                .check_records(partition, &shown, is_settled);
        }
    } else if partition == OFFSETS
        && is_current
        && let Some(states) = offset_states(sim, node)
    {
        return sim.oracle.ledger.check_offsets(&states);
    }
    Ok(())
}

/// `None` while the log is being truncated, and once it has lost its first records to the remote store.
fn read_committed(log: &Log<SimDisk>, stable: Offset) -> Option<Vec<Value>> {
    let (mut next, mut shown) = (Offset(0), Vec::new());
    while let Some((range, aborted)) =
        poll_once(log.read_committed(next..stable, 700, true))?.ok()?
    {
        let bytes = poll_once(range.file.read_at(range.position, range.length))?.ok()?;
        let aborted = (aborted.iter()).map(|it| (it.first_offset.0, it.producer_id.0));
        next = show_committed(&bytes, aborted.collect(), next, &mut shown);
    }
    Some(shown)
}

/// Filters one fetch as clients do. `aborted` has the first offset and the producer of each aborted
/// transaction that came with it. Gives the offset to fetch next.
pub fn show_committed(
    bytes: &[u8],
    mut aborted: Vec<(i64, i64)>,
    mut next: Offset,
    shown: &mut Vec<Value>,
) -> Offset {
    aborted.sort_unstable();
    let (mut aborted, mut hidden) = (aborted.into_iter().peekable(), Vec::new());
    for batch in Batches::new(bytes).map(Result::unwrap) {
        let (id, offset) = (batch.header.producer_id.0, batch.header.base_offset.0);
        while let Some((_, producer)) = aborted.next_if(|it| it.0 <= offset) {
            hidden.push(producer);
        }
        match Marker::read(&batch) {
            Some(marker) => hidden.retain(|it| marker.commit || *it != id),
            None if hidden.contains(&id) => {}
            None => records::decode(&batch, next, |_, it| shown.push(it.value)),
        }
        next = batch.header.last_offset() + 1;
    }
    next
}

fn offset_states(sim: &Sim, node: &Node) -> Option<Vec<OffsetState>> {
    let notes = OffsetFetchRequestTopics::default()
        .with_name(TopicName(NOTES.0.into()))
        .with_partition_indexes((0..sim.oracle.ledger.count() as i32).collect());
    let query = OffsetQuery {
        topics: Some([notes].into()),
        member_id: None,
        member_epoch: -1,
        require_stable: true,
    };
    let fetch =
        |it: &mut GroupCoordinator, now: Now<'_>| it.fetch_offsets(&GROUP, &query, now.topics);
    let topics = inspect(node, OFFSETS, fetch)?.unwrap();
    let offsets = topics.iter().flat_map(|topic| &topic.partitions);
    let states = offsets.map(|it| match ErrorCode::try_from_code(it.error_code) {
        Some(ErrorCode::UnstableOffsetCommit) => OffsetState::Pending,
        None if it.committed_offset == i64::from(it.partition_index) => OffsetState::Present,
        _ => OffsetState::Absent,
    });
    Some(states.collect())
}
