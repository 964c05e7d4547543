//! Sends the controller what one manager's replicas have to tell it: ISR changes, failed logs, and the
//! log ends of leaderless partitions.
//!
//! Each kind has one command in flight, and the next command takes all that was queued meanwhile.

use std::collections::BTreeSet;
use std::rc::Rc;

use futures_lite::FutureExt;

use super::env::{CommandError, Environment};
use super::manager::ReplicaManager;
use crate::log_throttle::{LogThrottle, log_if_admitted};
use crate::metadata::{Command, ImageVersion, IsrChange, Outcome};
use crate::replication::ProposalOutcome;

/// A new controller has none of the reports, so they are repeated until the partition has a leader.
const REPORT_INTERVAL_MS: i64 = 500;
/// In each period of the log throttle. A broker's restart changes the ISR of each of its partitions.
const ISR_LINES: u32 = 20;

pub(super) fn start<E: Environment>(manager: &Rc<ReplicaManager<E>>) {
    manager.env().spawn(send_isr_proposals(manager.clone()));
    manager.env().spawn(send_log_failures(manager.clone()));
    manager.env().spawn(send_log_ends(manager.clone()));
}

/// Gives an outcome for each of the command's `count` items.
async fn submit(
    env: &impl Environment,
    command: Command,
    count: usize,
) -> (Vec<ProposalOutcome>, ImageVersion) {
    let for_all = |outcome| (vec![outcome; count], ImageVersion::default());
    match env.submit(command).await {
        Ok((Outcome::Partitions(results), version)) if results.len() == count => {
            let outcomes = results.into_iter().map(|result| match result {
                Ok(()) => ProposalOutcome::Committed,
                Err(refusal) => ProposalOutcome::Refused(refusal.code),
            });
            (outcomes.collect(), version)
        }
        Ok((Outcome::Refused(refusal), _)) => for_all(ProposalOutcome::Refused(refusal.code)),
        Err(CommandError::NotAttempted) => for_all(ProposalOutcome::NotAttempted),
        _ => for_all(ProposalOutcome::Unknown),
    }
}

async fn send_isr_proposals<E: Environment>(manager: Rc<ReplicaManager<E>>) {
    let (context, env) = (&manager.context, manager.env());
    let throttle = LogThrottle::<ISR_LINES>::new();
    loop {
        let proposals = context.queues.isr_proposals.take().await;
        let changes = proposals.iter().map(|(id, proposal)| IsrChange {
            partition: *id,
            leader_epoch: proposal.leader_epoch,
            partition_epoch: proposal.partition_epoch,
            isr: proposal.isr.clone(),
        });
        let command = Command::AlterPartitions {
            node: context.node_id(),
            broker_epoch: env.broker_epoch(),
            changes: changes.collect(),
        };
        let (outcomes, _) = submit(env, command, proposals.len()).await;
        for ((id, proposal), outcome) in proposals.into_iter().zip(outcomes) {
            let Some(partition) = manager.partition(id) else {
                continue;
            };
            if outcome == ProposalOutcome::Committed {
                let isr: Vec<_> = proposal.isr.iter().map(|(node, _)| node.0).collect();
                let admitted = throttle.admit_at(env.steady_ms());
                log_if_admitted!(admitted, info, "the ISR of {partition} is now {isr:?}");
            }
            if let Ok(open) = partition.open_log() {
                let now_ms = env.steady_ms();
                partition.step(&open, |it| {
                    it.handle_proposal_outcome(&proposal, outcome, now_ms)
                });
            }
        }
    }
}

async fn send_log_failures<E: Environment>(manager: Rc<ReplicaManager<E>>) {
    let (context, env) = (&manager.context, manager.env());
    loop {
        let queued = context.queues.log_failures.take().await;
        let (failures, senders): (Vec<_>, Vec<_>) = queued.into_iter().unzip();
        let command = Command::ReplicaFailed {
            node: context.node_id(),
            broker_epoch: env.broker_epoch(),
            failures,
        };
        let (outcomes, version) = submit(env, command, senders.len()).await;
        for (sender, outcome) in senders.into_iter().zip(outcomes) {
            if outcome == ProposalOutcome::Committed {
                sender.send(version);
            }
        }
    }
}

async fn send_log_ends<E: Environment>(manager: Rc<ReplicaManager<E>>) {
    let (context, env) = (&manager.context, manager.env());
    let mut leaderless = BTreeSet::new();
    loop {
        let repeat = async {
            (context.sleep_ms((!leaderless.is_empty()).then_some(REPORT_INTERVAL_MS))).await;
            Vec::new()
        };
        let added = context.queues.leaderless.take().or(repeat).await;
        leaderless.extend(added);
        let mut logs = Vec::new();
        leaderless.retain(|id| {
            let summary = manager.partition(*id).and_then(|it| it.log_summary());
            summary.map(|summary| logs.push(summary)).is_some()
        });
        if !logs.is_empty() {
            let command = Command::ReportLogs {
                node: context.node_id(),
                broker_epoch: env.broker_epoch(),
                logs,
            };
            submit(env, command, leaderless.len()).await;
        }
    }
}
