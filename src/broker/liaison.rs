//! What one shard's replicas have to tell the controller, in batches.
//!
//! Each kind of message has one command in flight, and the next takes all that came meanwhile. None
//! waits for the shards to see its result.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashSet;
use futures_lite::FutureExt;
use tracing::{debug, info};

use super::partition::Partition;
use super::shard::Shard;
use crate::metadata::{Command, ImageVersion, IsrChange, Outcome, ReplicaFailure};
use crate::protocol::PartitionId;
use crate::replication::{IsrProposal, ProposalOutcome};
use crate::runtime::{self, Receiver, Sender, Signal};

/// A controller forgets reports when it is replaced, so they are repeated until there is a leader.
const REPORT_INTERVAL: Duration = Duration::from_millis(500);

struct Outbox<T> {
    items: RefCell<Vec<T>>,
    filled: Signal,
}

impl<T> Default for Outbox<T> {
    fn default() -> Self {
        Self {
            items: RefCell::default(),
            filled: Signal::default(),
        }
    }
}

impl<T> Outbox<T> {
    fn push(&self, item: T) {
        self.items.borrow_mut().push(item);
        self.filled.notify();
    }

    async fn take(&self) -> Vec<T> {
        let is_filled = || !self.items.borrow().is_empty();
        self.filled.wait_until(is_filled).await;
        self.items.take()
    }
}

#[derive(Default)]
pub struct Liaison {
    proposals: Outbox<(PartitionId, IsrProposal)>,
    failures: Outbox<(ReplicaFailure, Sender<ImageVersion>)>,
    leaderless: Outbox<PartitionId>,
}

impl Liaison {
    /// The verdict goes to [`Partition::handle_proposal_outcome`].
    pub fn propose(&self, partition: &Partition, proposal: IsrProposal) {
        let isr: Vec<_> = proposal.isr.iter().map(|(node, _)| node.0).collect();
        debug!("proposing the ISR {isr:?} for {partition}");
        self.proposals.push((partition.id, proposal));
    }

    /// Tries once. If the controller acts on it, the answer is an image that shows the result.
    pub fn report_failure(&self, failure: ReplicaFailure) -> Receiver<ImageVersion> {
        let (sender, receiver) = runtime::oneshot();
        self.failures.push((failure, sender));
        receiver
    }

    /// Reports the partition's log for as long as [`Partition::log_summary`] has something.
    pub fn keep_reporting(&self, id: PartitionId) {
        self.leaderless.push(id);
    }
}

pub(super) fn start(shard: &Rc<Shard>) {
    runtime::spawn(send_proposals(shard.clone()));
    runtime::spawn(send_failures(shard.clone()));
    runtime::spawn(send_reports(shard.clone()));
}

/// Gives a verdict for each of the command's `count` items.
async fn submit(
    shard: &Shard,
    command: Command,
    count: usize,
) -> (Vec<ProposalOutcome>, ImageVersion) {
    let for_all = |outcome| (vec![outcome; count], ImageVersion::default());
    match runtime::bridge(shard.node.control.submit(command)).await {
        Ok((Outcome::Partitions(results), version)) if results.len() == count => {
            let outcomes = results.into_iter().map(|result| match result {
                Ok(()) => ProposalOutcome::Committed,
                Err(refusal) => ProposalOutcome::Refused(refusal.code),
            });
            (outcomes.collect(), version)
        }
        Ok((Outcome::Refused(refusal), _)) => for_all(ProposalOutcome::Refused(refusal.code)),
        Err(error) if error.was_not_attempted() => for_all(ProposalOutcome::NotAttempted),
        _ => for_all(ProposalOutcome::Unknown),
    }
}

async fn send_proposals(shard: Rc<Shard>) {
    loop {
        let proposals = shard.liaison.proposals.take().await;
        let changes = proposals.iter().map(|(id, proposal)| IsrChange {
            partition: *id,
            leader_epoch: proposal.leader_epoch,
            partition_epoch: proposal.partition_epoch,
            isr: proposal.isr.clone(),
        });
        let command = Command::AlterPartitions {
            node: shard.node_id(),
            broker_epoch: shard.node.control.broker_epoch(),
            changes: changes.collect(),
        };
        let (outcomes, _) = submit(&shard, command, proposals.len()).await;
        for ((id, proposal), outcome) in proposals.into_iter().zip(outcomes) {
            let Some(partition) = shard.partition(id) else {
                continue;
            };
            if outcome == ProposalOutcome::Committed {
                let isr: Vec<_> = proposal.isr.iter().map(|(node, _)| node.0).collect();
                info!("the ISR of {partition} is now {isr:?}");
            }
            partition.handle_proposal_outcome(&proposal, outcome);
        }
    }
}

async fn send_failures(shard: Rc<Shard>) {
    loop {
        let queued = shard.liaison.failures.take().await;
        let (failures, senders): (Vec<_>, Vec<_>) = queued.into_iter().unzip();
        let command = Command::ReplicaFailed {
            node: shard.node_id(),
            broker_epoch: shard.node.control.broker_epoch(),
            failures,
        };
        let (outcomes, version) = submit(&shard, command, senders.len()).await;
        for (sender, outcome) in senders.into_iter().zip(outcomes) {
            if outcome == ProposalOutcome::Committed {
                sender.send(version);
            }
        }
    }
}

async fn send_reports(shard: Rc<Shard>) {
    let outbox = &shard.liaison.leaderless;
    let mut leaderless = HashSet::default();
    loop {
        let again = async {
            match leaderless.is_empty() {
                true => std::future::pending().await,
                false => runtime::sleep(REPORT_INTERVAL).await,
            }
            Vec::new()
        };
        let added = outbox.take().or(again).await;
        leaderless.extend(added);
        let mut logs = Vec::new();
        leaderless.retain(|id| {
            let summary = shard.partition(*id).and_then(|it| it.log_summary());
            summary.map(|summary| logs.push(summary)).is_some()
        });
        if !logs.is_empty() {
            let command = Command::ReportLogs {
                node: shard.node_id(),
                broker_epoch: shard.node.control.broker_epoch(),
                logs,
            };
            submit(&shard, command, leaderless.len()).await;
        }
    }
}
