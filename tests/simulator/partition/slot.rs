//! A node's place for one partition: empty, open, or closed until the controller knows of a loss.

use std::path::Path;

use hayase::metadata::{Command, ReplicaFailure};
use hayase::protocol::{NodeId, Offset};
use hayase::replication::ProposalOutcome;
use hayase::runtime::Disk;
use hayase::storage::sim::SimDisk;

use super::{Host, Marks, Partition, folder, stored};
use crate::env::{Env, finish, trace};
use crate::oracle::{Checked, Violation};
use crate::progress::Step;
use crate::quorum::partition_id;
use crate::uplink::Purpose;

/// How far the report of a failed log has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Report {
    DueAt(i64),
    /// Against this partition epoch.
    Sent(i32),
    Accepted(i32),
}

#[derive(Default)]
pub struct Slot {
    index: usize,
    pub open: Option<Partition>,
    /// Whether all of the log is lost, and the report.
    failure: Option<(bool, Report)>,
    /// The checkpoint files are replaced atomically, so they need no disk.
    marks: Marks,
    /// Where the log ended when it was last open.
    last_end: Offset,
}

impl Slot {
    pub fn new(index: usize) -> Self {
        Self {
            index,
            ..Self::default()
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn write_checkpoints(&mut self) {
        self.marks = self.open.as_ref().map_or(self.marks, Partition::marks);
    }

    /// Forgets all that a process holds.
    pub fn abandon(&mut self, env: &mut Env, node: NodeId) {
        *env.oracle.partitions[self.index].log(node) = None;
        self.last_end = self.open.take().map_or(self.last_end, |it| it.log_end());
        self.failure = None;
    }

    /// Closes an open log, which has lost its unsynced tail or, if `is_lost`, everything.
    pub fn fail(&mut self, env: &mut Env, node: NodeId, is_lost: bool) {
        if self.open.is_some() {
            env.progress.note(Step::LogFailure);
            self.abandon(env, node);
            self.failure = Some((is_lost, Report::DueAt(env.now_ms)));
        }
    }

    pub fn remove_folder(&mut self, disk: &SimDisk) -> Checked {
        (self.marks, self.last_end) = Default::default();
        match finish(disk.remove_dir_all(&folder(self.index))) {
            Ok(()) => stored(disk.sync_dir(Path::new("/"))),
            Err(_) => Ok(()),
        }
    }

    /// Opens, updates or removes the replica, as the host's metadata has it.
    pub fn reconcile(&mut self, host: &mut Host<'_>, was_clean: bool) -> Checked {
        let Some((topic, state)) = host.image.partition(partition_id(self.index)) else {
            return Ok(());
        };
        if !state.replicas.contains(&host.node) {
            if self.open.is_some() {
                trace!(host.env, "n{} removes t-{}", host.node, self.index);
            }
            self.abandon(host.env, host.node);
            return self.remove_folder(host.disk);
        }
        match self.failure {
            Some((_, Report::Accepted(epoch))) if epoch < state.partition_epoch => {
                self.failure = None
            }
            Some(_) => return Ok(()),
            None => {}
        }
        if self.open.is_none() {
            let partition = Partition::open(host, self.index, self.marks, was_clean)?;
            if partition.log_end() < self.last_end {
                host.env.progress.note(Step::RecordsLostInCrash);
            }
            self.open = Some(partition);
        }
        self.open
            .as_mut()
            .unwrap()
            .take_role(host.env, topic, state);
        Ok(())
    }

    /// Does all that is due, and says when there will be more.
    pub fn work(&mut self, host: &mut Host<'_>) -> Result<i64, Violation> {
        match &mut self.failure {
            Some((_, Report::DueAt(due_ms))) if *due_ms > host.env.now_ms => return Ok(*due_ms),
            Some((is_lost, report @ Report::DueAt(_))) => {
                let partition = partition_id(self.index);
                let partition_epoch = host.image.partition(partition).unwrap().1.partition_epoch;
                *report = Report::Sent(partition_epoch);
                let command = Command::ReplicaFailed {
                    node: host.node,
                    broker_epoch: host.broker_epoch,
                    failures: vec![ReplicaFailure {
                        partition,
                        partition_epoch,
                        is_lost: *is_lost,
                    }],
                };
                (host.uplink).call(
                    host.env,
                    command,
                    Purpose::Failure(self.index, partition_epoch),
                );
            }
            Some((_, Report::Accepted(_))) => self.reconcile(host, false)?,
            _ => {}
        }
        self.open.as_mut().map_or(Ok(i64::MAX), |it| it.work(host))
    }

    pub fn handle_failure_verdict(
        &mut self,
        partition_epoch: i32,
        verdict: ProposalOutcome,
        now_ms: i64,
    ) {
        if let Some((_, report)) = self
            .failure
            .as_mut()
            .filter(|it| it.1 == Report::Sent(partition_epoch))
        {
            *report = match verdict {
                ProposalOutcome::Committed => Report::Accepted(partition_epoch),
                _ => Report::DueAt(now_ms + 100),
            };
        }
    }
}
