//! Drives a real [`Replica`] and its real [`Log`], as a broker's partition task does.

mod auditing;
mod calls;
mod following;
mod hosting;
mod leading;
mod slot;

use std::path::PathBuf;
use std::sync::Arc;

use hayase::config::TopicConfig;
use hayase::metadata::{ClusterImage, Command, IsrChange, LogSummary, PartitionState, Topic};
use hayase::protocol::{LeaderEpoch, NodeId, Offset};
use hayase::replication::{FetchPosition, FlushPolicy, FollowerFetch, Replica, ReplicaSettings};
use hayase::storage::sim::SimDisk;
use hayase::storage::{Checkpoint, Log};

use self::calls::Desk;
pub use self::slot::Slot;
use crate::env::{Env, finish, trace};
use crate::message::{Caller, Message, Party};
use crate::oracle::{Checked, Mirror, Violation, ensure};
use crate::plan::Load;
use crate::quorum::{TOPIC, partition_id};
use crate::records::{self, Value};
use crate::uplink::{Purpose, Uplink};

const FETCH_WAIT_MS: i64 = 300;
const REPORT_MS: i64 = 400;

/// What a partition uses of the node that it is on.
pub struct Host<'a> {
    pub env: &'a mut Env,
    pub node: NodeId,
    pub broker_epoch: i64,
    pub image: &'a ClusterImage,
    pub disk: &'a SimDisk,
    pub uplink: &'a mut Uplink,
}

impl Host<'_> {
    fn send(&mut self, to: Party, message: Message) {
        self.env.send(Party::Node(self.node), to, message);
    }
}

/// A partition's entries in the checkpoint files.
#[derive(Clone, Copy, Default)]
pub struct Marks {
    recovery_point: Offset,
    log_start: Offset,
    high_watermark: Offset,
}

/// Who is told when a batch is committed.
pub enum Waiter {
    /// With the first record of its batch, and where that is.
    Producer(Party, Value, Offset),
    Caller(Caller),
    /// This partition's own, in that epoch.
    Coordinator(LeaderEpoch),
}

/// A fetch that the leader has nothing for yet.
struct Parked {
    id: u64,
    fetch: FollowerFetch,
    until_ms: i64,
}

pub struct Partition {
    index: usize,
    log: Log<SimDisk>,
    pub replica: Replica<Waiter>,
    parked: Vec<Parked>,
    /// The latest fetch, and when to send another from the same position.
    asked: Option<(u64, FetchPosition, i64)>,
    /// When the disk gets round to the syncs that are wanted.
    sync_ms: Option<i64>,
    report_ms: i64,
    /// The log start and high watermark that the oracle has seen.
    checked: Option<(Offset, Offset)>,
    /// While it leads, in a run with coordinators.
    desk: Option<Box<Desk>>,
}

fn settings(env: &Env, topic: &Topic, state: &PartitionState) -> ReplicaSettings {
    ReplicaSettings {
        flush: FlushPolicy {
            messages: topic.config.flush_messages,
            interval_ms: topic.config.flush_ms,
        },
        min_isr: topic.min_isr(state),
        lag_max_ms: env.plan.lag_max_ms,
    }
}

fn folder(index: usize) -> PathBuf {
    format!("/t-{index}").into()
}

fn stored<T, E: ToString>(work: impl Future<Output = Result<T, E>>) -> Result<T, Violation> {
    finish(work).map_err(Violation::of_storage)
}

impl Partition {
    pub fn open(
        host: &mut Host<'_>,
        index: usize,
        marks: Marks,
        was_clean: bool,
    ) -> Result<Self, Violation> {
        let (topic, state) = host.image.partition(partition_id(index)).unwrap();
        let now_ms = host.env.now_ms;
        let checkpoint = Checkpoint {
            clean_shutdown: was_clean,
            recovery_point: marks.recovery_point,
            log_start: marks.log_start,
        };
        // Smaller than a topic may ask for, so that a short run rolls segments.
        let config = Arc::new(TopicConfig {
            segment_bytes: host.env.plan.segment_bytes,
            index_interval_bytes: 300,
            ..TopicConfig::clone(&topic.config)
        });
        let log = stored(Log::open(
            host.disk.clone(),
            folder(index),
            TOPIC,
            config,
            checkpoint,
            now_ms,
        ))?;
        stored(log.flush_recovered())?;
        let settings = settings(host.env, topic, state);
        let replica = Replica::new(host.node, settings, &log, marks.high_watermark, now_ms);
        let mut partition = Self {
            index,
            log,
            replica,
            parked: Vec::new(),
            asked: None,
            sync_ms: None,
            report_ms: 0,
            checked: None,
            desk: None,
        };
        partition.read_back(host, "opens")?;
        Ok(partition)
    }

    pub fn take_role(&mut self, env: &Env, topic: &Topic, state: &PartitionState) {
        if let Some(epoch) = self.replica.epoch_to_begin(state) {
            finish(self.log.begin_epoch(epoch));
        }
        (self.replica).handle_state(state, settings(env, topic, state), env.now_ms);
    }

    pub fn log_end(&self) -> Offset {
        self.log.log_end()
    }

    pub fn marks(&self) -> Marks {
        Marks {
            recovery_point: self.log.recovery_point(),
            log_start: self.log.log_start(),
            high_watermark: self.replica.high_watermark(),
        }
    }

    pub fn close(&self) -> Checked {
        stored(self.log.close())
    }

    /// Shows the oracle the whole log anew.
    pub fn read_back(&mut self, host: &mut Host<'_>, verb: &str) -> Checked {
        let mirror = Mirror::starting_at(self.log.log_start());
        *host.env.oracle.partitions[self.index].log(host.node) = Some(mirror);
        self.checked = None;
        self.read_back_news(host, verb)
    }

    /// These reads are not the broker's, so they do not bring a crash nearer.
    fn read_back_news(&self, host: &mut Host<'_>, verb: &str) -> Checked {
        let (node, index, start, end) =
            (host.node, self.index, self.log.log_start(), self.log_end());
        trace!(
            host.env,
            "n{node} {verb} t-{index}, which holds {start}..{end}"
        );
        let faults = std::mem::take(&mut *host.disk.faults());
        let history = &mut host.env.oracle.partitions[index];
        let mirror = history.log(node).as_mut().unwrap();
        while mirror.end() < end {
            let from = mirror.end();
            let bytes = records::read(&self.log, from..end, 1 << 20)?;
            let mut last = from + -1;
            records::decode(&bytes, from, |offset, entry| {
                mirror.push(entry);
                last = offset;
            });
            ensure!(
                last >= from && last + 1 == mirror.end(),
                Storage,
                "t-{index} on n{node} has a gap after {from}"
            );
        }
        *host.disk.faults() = faults;
        history.check_electable()
    }

    pub fn handle_message(
        &mut self,
        host: &mut Host<'_>,
        from: Party,
        message: Message,
    ) -> Checked {
        match message {
            Message::Produce {
                first, batch, acks, ..
            } => self.produce(host, from, first, batch, acks),
            Message::Consume { from: offset, .. } if self.replica.is_leader() => {
                let offsets = offset.clamp(self.log.log_start(), self.log_end())
                    ..self.replica.high_watermark();
                let records = records::read(&self.log, offsets.clone(), 1_000)?;
                host.send(
                    from,
                    Message::Consumed {
                        from: offsets.start,
                        records,
                    },
                );
                Ok(())
            }
            Message::Call { caller, call, .. } => self.handle_call(host, caller, *call),
            Message::Answer { id, outcome, .. } => self.handle_answer(host, id, *outcome),
            Message::Fetch { id, fetch, .. } => {
                let until_ms = host.env.now_ms + FETCH_WAIT_MS;
                self.serve(
                    host,
                    Parked {
                        id,
                        fetch,
                        until_ms,
                    },
                )
            }
            // Late and repeated replies get through, which a connection would not allow.
            Message::Fetched {
                id,
                fetch,
                reply,
                records,
                ..
            } if fetch.broker_epoch == host.broker_epoch => {
                if let Some((_, _, again_ms)) = self.asked.as_mut().filter(|it| it.0 == id) {
                    *again_ms = if reply.is_ok() {
                        0
                    } else {
                        host.env.within(200)
                    };
                }
                reply.map_or(Ok(()), |reply| {
                    self.follow(host, fetch.position, reply, records)
                })
            }
            _ => Ok(()),
        }
    }

    fn delete_before(&mut self, host: &mut Host<'_>, offset: Offset) -> Checked {
        stored(self.log.delete_before(offset))?;
        stored(
            self.log
                .apply_retention(self.replica.high_watermark(), host.env.now_ms),
        )?;
        self.read_back(host, "trims")
    }

    /// Does all that is due, and says when there will be more.
    pub fn work(&mut self, host: &mut Host<'_>) -> Result<i64, Violation> {
        let now_ms = host.env.now_ms;
        self.sync(host)?;
        if self
            .replica
            .next_deadline_ms()
            .is_some_and(|it| it <= now_ms)
        {
            self.replica.tick(now_ms);
        }
        let (end, epoch) = (self.log_end(), self.replica.leader_epoch());
        let is_over = |it: &Parked| {
            let asked = it.fetch.position;
            it.until_ms <= now_ms || asked.offset != end || asked.leader_epoch != epoch
        };
        while let Some(place) = self.parked.iter().position(is_over) {
            let request = self.parked.remove(place);
            self.serve(
                host,
                Parked {
                    until_ms: now_ms,
                    ..request
                },
            )?;
        }
        self.check(host)?;
        self.answer_waiters(host);
        let deadlines = [
            match host.env.plan.load {
                Load::Records => None,
                Load::Coordinators => self.attend(host)?,
            },
            self.tell_controller(host),
            self.fetch(host),
            self.sync_ms,
            self.replica.next_deadline_ms(),
            self.parked.iter().map(|it| it.until_ms).min(),
        ];
        Ok(deadlines.into_iter().flatten().min().unwrap_or(i64::MAX))
    }

    fn sync(&mut self, host: &mut Host<'_>) -> Checked {
        let env = &mut *host.env;
        let is_due = self
            .replica
            .sync_due_ms()
            .is_some_and(|it| it <= env.now_ms);
        if self.sync_ms.take_if(|it| *it <= env.now_ms).is_none() {
            if self.sync_ms.is_none() && (is_due || self.log.has_rolled_segments_to_flush()) {
                let is_slow = !is_due || env.mishap(50);
                self.sync_ms = Some(env.within(if is_slow { 500 } else { 10 }));
            }
            return Ok(());
        }
        if is_due {
            self.replica.handle_sync_started();
            let synced = stored(self.log.flush())?;
            trace!(
                env,
                "n{} has synced t-{} up to {synced}", host.node, self.index
            );
            self.replica.handle_synced(synced);
        }
        if self.log.has_rolled_segments_to_flush() {
            stored(self.log.flush_rolled())?;
        }
        Ok(())
    }

    fn check(&mut self, host: &mut Host<'_>) -> Checked {
        let (node, index) = (host.node, self.index);
        let (start, high_watermark) = (self.log.log_start(), self.replica.high_watermark());
        if self.checked.replace((start, high_watermark)) != Some((start, high_watermark)) {
            trace!(
                host.env,
                "n{node} has the high watermark of t-{index} at {high_watermark}"
            );
            let history = &mut host.env.oracle.partitions[index];
            history.check_committed(node, start, high_watermark)?;
            history.check_electable()?;
        }
        let (history, latest) = (
            &host.env.oracle.partitions[index],
            self.replica.latest_offset(),
        );
        latest.map_or(Ok(()), |it| {
            history.check_latest_offset(self.replica.leader_epoch(), it)
        })
    }

    fn tell_controller(&mut self, host: &mut Host<'_>) -> Option<i64> {
        let (node, broker_epoch, partition) =
            (host.node, host.broker_epoch, partition_id(self.index));
        if let Some(proposal) = self.replica.poll_proposal() {
            let changes = vec![IsrChange {
                partition,
                leader_epoch: proposal.leader_epoch,
                partition_epoch: proposal.partition_epoch,
                isr: proposal.isr.clone(),
            }];
            let command = Command::AlterPartitions {
                node,
                broker_epoch,
                changes,
            };
            (host.uplink).call(host.env, command, Purpose::Proposal(self.index, proposal));
        }
        let report = self.replica.log_report(&self.log)?;
        if self.report_ms <= host.env.now_ms {
            self.report_ms = host.env.now_ms + REPORT_MS;
            let end_of = |epoch| self.log.end_of_epoch(epoch);
            let logs = vec![LogSummary::new(
                partition,
                report.leader_epoch,
                report.last_epoch,
                report.log_end,
                end_of,
            )];
            let command = Command::ReportLogs {
                node,
                broker_epoch,
                logs,
            };
            host.uplink.call(host.env, command, Purpose::Report);
        }
        Some(self.report_ms)
    }
}
