//! openraft's log and state machine. Both are held in memory, and persisted in one journal.
//!
//! A snapshot rewrites the journal as that snapshot, the vote and the later entries. So purging
//! entries needs no write, and a snapshot for which the disk has no room loses nothing.
//!
//! An append returns at once and is synced in the background, so that a slow disk delays commits
//! but no heartbeat.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, IOFlushed, RaftLogStorage, RaftStateMachine};
use openraft::type_config::alias::{SnapshotOf, StoredMembershipOf};
use openraft::{
    BasicNode, EntryPayload, LogIdOptionExt, LogState, Membership, RaftLogReader,
    RaftSnapshotBuilder,
};

use super::format::JournalEvent;
use super::journal::{self, Journal, JournalFrame, OpenError};
use super::lock::lock;
use super::state_file::{JournalPosition, StateFile};
use super::types::{Entry, LogId, MetadataBatch, RaftId, RaftTypes, SnapshotMeta, Vote};
use crate::metadata::record::Recovered;
use crate::metadata::{ClusterImage, ImageVersion, Record};

/// About how many records one message to a follower holds, unless its first entry has more.
const RECORDS_PER_MESSAGE: usize = 10_000;

pub type Snapshot = SnapshotOf<RaftTypes, MetadataBatch>;

/// The whole journal of a node that has nothing but this snapshot and this vote.
pub fn first_frames(vote: Vote, Snapshot { meta, snapshot }: Snapshot) -> [JournalFrame; 2] {
    [
        JournalEvent::Snapshot(meta, snapshot),
        JournalEvent::Vote(vote),
    ]
    .map(|it| it.to_frame())
}

/// A handle; clones share the state.
#[derive(Clone)]
pub struct RaftStore(Arc<StoreState>);

struct StoreState {
    /// Held for the whole of a write, and only on a blocking thread.
    journal: Mutex<Journal>,
    state_file: Mutex<Option<StateFile>>,
    /// Never held during disk I/O.
    log: Mutex<RaftLog>,
    applied: Mutex<AppliedState>,
    empty: ClusterImage,
}

/// The Raft state that results from replaying the journal's events.
#[derive(Default)]
pub struct RaftLog {
    vote: Option<Vote>,
    entries: BTreeMap<u64, Entry>,
    purged: Option<LogId>,
    snapshot: Option<Snapshot>,
    /// The size of the journal after the last attempt to save a snapshot.
    snapshot_bytes: u64,
    unwritten: Unwritten,
}

/// The events that are applied in memory and queued for the journal, in order.
#[derive(Default)]
struct Unwritten {
    events: Vec<JournalEvent>,
    waiting: Vec<IOFlushed<RaftTypes>>,
}

#[derive(Clone)]
struct AppliedState {
    meta: SnapshotMeta,
    image: ClusterImage,
}

impl RaftLog {
    /// Reads the journal at `path`, and writes nothing. This blocks.
    pub fn read(path: &Path) -> Result<Self, OpenError> {
        let mut log = Self::default();
        journal::read(path, |frame| {
            log.record(JournalEvent::from_frame(&frame).map_err(|error| error.to_string())?);
            Ok(())
        })?;
        log.purge(log.snapshot.as_ref().and_then(|it| it.meta.last_log_id));
        Ok(log)
    }

    /// Whether this node has neither voted nor stored anything.
    pub fn is_empty(&self) -> bool {
        self.vote.is_none() && self.entries.is_empty() && self.snapshot.is_none()
    }

    fn last_entry(&self) -> Option<LogId> {
        self.entries.values().next_back().map(|entry| entry.log_id)
    }

    pub fn last_log_id(&self) -> Option<LogId> {
        self.last_entry().or(self.purged)
    }

    pub fn end(&self) -> u64 {
        self.last_log_id().next_index()
    }

    pub fn position(&self) -> JournalPosition {
        self.position_at(self.last_log_id())
    }

    fn position_at(&self, last: Option<LogId>) -> JournalPosition {
        let position = |Vote { leader_id, .. }| JournalPosition {
            term: leader_id.term,
            voted_for: leader_id.node_id,
            log_end: (last.filter(|last| *last.committed_leader_id() == leader_id)).next_index(),
        };
        self.vote.map(position).unwrap_or_default()
    }

    /// The metadata and the members as they are if every entry is committed.
    pub fn apply_all(
        &self,
        empty: ClusterImage,
    ) -> io::Result<(ClusterImage, Membership<RaftId, BasicNode>)> {
        let mut applied = match &self.snapshot {
            Some(snapshot) => AppliedState::restore(&empty, snapshot)?,
            None => AppliedState::new(empty),
        };
        for entry in self.entries.values() {
            applied.apply(entry.clone())?;
        }
        let members = applied.meta.last_membership.membership().clone();
        Ok((applied.image, members))
    }

    /// The records of the last decision since the snapshot, if there is one.
    pub fn last_change(&self) -> Arc<[Record]> {
        let mut latest_first = self.entries.values().rev();
        let change = latest_first.find_map(|entry| match &entry.payload {
            EntryPayload::Normal(change) => Some(change.0.clone()),
            _ => None,
        });
        change.unwrap_or_default()
    }

    fn record(&mut self, event: JournalEvent) {
        match event {
            JournalEvent::Vote(vote) => self.vote = Some(vote),
            JournalEvent::Entry(entry) => drop(self.entries.insert(entry.log_id.index(), entry)),
            JournalEvent::Truncation(index) => drop(self.entries.split_off(&index)),
            JournalEvent::Snapshot(meta, snapshot) => {
                self.snapshot = Some(Snapshot { meta, snapshot })
            }
        }
    }

    fn queue(&mut self, event: JournalEvent) {
        self.unwritten.events.push(event.clone());
        self.record(event);
    }

    fn purge(&mut self, last: Option<LogId>) {
        self.entries = self.entries.split_off(&last.next_index());
        self.purged = self.purged.max(last);
    }
}

impl AppliedState {
    fn new(image: ClusterImage) -> Self {
        let meta = SnapshotMeta::default();
        Self { meta, image }
    }

    fn apply(&mut self, Entry { log_id, payload }: Entry) -> io::Result<()> {
        let change = match payload {
            EntryPayload::Blank => None,
            EntryPayload::Normal(change) => Some(change),
            EntryPayload::Membership(members) => {
                self.meta.last_membership =
                    StoredMembershipOf::<RaftTypes>::new(Some(log_id), members);
                None
            }
        };
        self.advance(Some(log_id), change.as_ref())
    }

    fn restore(empty: &ClusterImage, snapshot: &Snapshot) -> io::Result<Self> {
        let mut applied = Self {
            meta: snapshot.meta.clone(),
            image: empty.clone(),
        };
        applied.advance(snapshot.meta.last_log_id, Some(&snapshot.snapshot))?;
        Ok(applied)
    }

    fn advance(&mut self, to: Option<LogId>, change: Option<&MetadataBatch>) -> io::Result<()> {
        for record in change.iter().flat_map(|change| change.0.iter()) {
            self.image.apply(record).map_err(io::Error::other)?;
        }
        self.meta.last_log_id = to;
        self.image.set_version(ImageVersion(to.next_index()));
        Ok(())
    }
}

impl StoreState {
    /// Writes all that is queued with one fsync. Once that has failed, so does every later call.
    fn flush(&self, journal: &mut Journal) -> io::Result<()> {
        let (Unwritten { events, waiting }, position) = {
            let mut log = lock(&self.log);
            // The snapshot is left out, since it is in memory before it is in the journal.
            let position = log.position_at(log.last_entry());
            (std::mem::take(&mut log.unwritten), position)
        };
        let frames: Vec<_> = events.iter().map(JournalEvent::to_frame).collect();
        let written = match frames.is_empty() {
            true => journal.check_usable(),
            // Memory is now ahead of the file, so later events would be written after a gap.
            false => journal.append(&frames).inspect_err(|_| journal.close()),
        };
        if let (Ok(()), Some(state_file)) = (&written, &mut *lock(&self.state_file)) {
            state_file.advance(position);
        }
        for flushed in waiting {
            let copy = |error: &io::Error| io::Error::new(error.kind(), error.to_string());
            flushed.io_completed(written.as_ref().map_err(copy).copied());
        }
        written
    }
}

impl RaftStore {
    /// Reads the journal at `path`, which is created if it is missing. This blocks.
    pub fn open(path: &Path, empty: ClusterImage) -> Result<Self, OpenError> {
        let mut log = RaftLog::default();
        let mut applied = AppliedState::new(empty.clone());
        let journal = Journal::open(path, |frame| {
            let event = JournalEvent::from_frame(&frame).map_err(|error| error.to_string())?;
            let is_snapshot = matches!(event, JournalEvent::Snapshot(..));
            log.record(event);
            if is_snapshot {
                log.snapshot_bytes = frame.body.len() as u64;
            }
            if let Some(snapshot) = log.snapshot.as_ref().filter(|_| is_snapshot) {
                applied =
                    AppliedState::restore(&empty, snapshot).map_err(|error| error.to_string())?;
            }
            Ok(())
        })?;
        log.purge(applied.meta.last_log_id);
        let (journal, log, applied) = (Mutex::new(journal), Mutex::new(log), Mutex::new(applied));
        Ok(Self(Arc::new(StoreState {
            journal,
            state_file: Mutex::default(),
            log,
            applied,
            empty,
        })))
    }

    /// From now on each write to the journal is noted in the [`StateFile`] at `path`.
    pub fn keep_state_file(&self, path: PathBuf) {
        *lock(&self.0.state_file) = Some(StateFile::new(path));
    }

    /// The metadata as of the last entry applied.
    pub fn image(&self) -> ClusterImage {
        lock(&self.0.applied).image.clone()
    }

    pub fn version(&self) -> ImageVersion {
        lock(&self.0.applied).image.version()
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0.log).is_empty()
    }

    /// The cluster's last quorum recovery. That record is always in a snapshot, and so is applied
    /// from the start.
    pub fn recovery(&self) -> Option<Recovered> {
        lock(&self.0.applied).image.recovery().cloned()
    }

    /// The cluster id, or an empty string. After a restart it is in the log long before it is
    /// applied.
    pub fn cluster_id(&self) -> String {
        let applied = lock(&self.0.applied).image.cluster_id().to_owned();
        if !applied.is_empty() {
            return applied;
        }
        let log = lock(&self.0.log);
        let in_log = log.entries.values().find_map(|entry| match &entry.payload {
            EntryPayload::Normal(change) => change.0.iter().find_map(|record| match record {
                Record::ClusterCreated(created) => Some(created.cluster_id.clone()),
                _ => None,
            }),
            _ => None,
        });
        in_log.unwrap_or_default()
    }

    pub fn snapshot_bytes(&self) -> u64 {
        lock(&self.0.log).snapshot_bytes
    }

    /// See [`Journal::reserve`]. Returns the bytes that the journal's frames take so far.
    pub async fn reserve(&self, body_bytes: u64, spare_bytes: u64) -> io::Result<u64> {
        self.with_journal(move |journal, shared| {
            shared.flush(journal)?;
            journal.reserve(body_bytes, spare_bytes)?;
            Ok(journal.used_bytes())
        })
        .await
    }

    /// Waits for any write in progress, such as a snapshot's, and refuses all later ones.
    pub async fn close(&self) {
        let closed = self.with_journal(|journal, shared| {
            let flushed = shared.flush(journal);
            journal.close();
            flushed
        });
        // What could not be written was never acknowledged.
        let _ = closed.await;
    }

    async fn with_journal<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Journal, &StoreState) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let shared = self.0.clone();
        tokio::task::spawn_blocking(move || work(&mut lock(&shared.journal), &shared)).await?
    }

    /// Returns once every event so far is on disk.
    pub async fn flush(&self) -> io::Result<()> {
        self.with_journal(|journal, shared| shared.flush(journal))
            .await
    }

    async fn write(&self, event: JournalEvent) -> io::Result<()> {
        lock(&self.0.log).queue(event);
        self.flush().await
    }

    /// Stores both in an empty journal at once, ahead of their installation in Raft.
    pub async fn write_first_snapshot(&self, vote: Vote, snapshot: Snapshot) -> io::Result<()> {
        self.with_journal(move |journal, shared| {
            let is_empty = lock(&shared.log).is_empty();
            match is_empty {
                true => journal.rewrite(&first_frames(vote, snapshot)),
                false => Err(io::Error::other("the node has joined a cluster meanwhile")),
            }
        })
        .await
    }

    /// Makes `snapshot` the current one, and rewrites the journal from it.
    async fn save(&self, Snapshot { meta, snapshot }: Snapshot) -> io::Result<()> {
        self.with_journal(move |journal, shared| {
            shared.flush(journal)?;
            let last = meta.last_log_id;
            let mut events = vec![JournalEvent::Snapshot(meta, snapshot)];
            {
                let mut log = lock(&shared.log);
                if log
                    .snapshot
                    .as_ref()
                    .is_some_and(|newer| newer.meta.last_log_id > last)
                {
                    return Ok(());
                }
                log.record(events[0].clone());
                events.extend(log.vote.map(JournalEvent::Vote));
                let later = log
                    .entries
                    .range(last.next_index()..)
                    .map(|(_, entry)| entry);
                // An entry of an older term belongs to a history that the snapshot has replaced.
                let later = later.filter(|entry| Some(entry.log_id) > last);
                events.extend(later.cloned().map(JournalEvent::Entry));
            }
            let saved = journal.rewrite(
                &events
                    .iter()
                    .map(JournalEvent::to_frame)
                    .collect::<Vec<_>>(),
            );
            lock(&shared.log).snapshot_bytes = journal.used_bytes();
            saved
        })
        .await
    }
}

impl RaftLogReader<RaftTypes> for RaftStore {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let log = lock(&self.0.log);
        let from = log
            .entries
            .range((range.start_bound(), std::ops::Bound::Unbounded));
        let within = from.take_while(|(index, _)| range.contains(index));
        Ok(within.map(|(_, entry)| entry.clone()).collect())
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        let mut entries = self.try_get_log_entries(start..end).await?;
        let mut records = 0;
        entries.retain(|entry| {
            let fits = records < RECORDS_PER_MESSAGE;
            if let EntryPayload::Normal(change) = &entry.payload {
                records += change.0.len();
            }
            fits
        });
        Ok(entries)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(lock(&self.0.log).vote)
    }
}

impl RaftLogStorage<RaftTypes> for RaftStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<RaftTypes>> {
        let log = lock(&self.0.log);
        Ok(LogState {
            last_purged_log_id: log.purged,
            last_log_id: log.last_log_id(),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.write(JournalEvent::Vote(*vote)).await
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<RaftTypes>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let mut log = lock(&self.0.log);
        for entry in entries {
            log.queue(JournalEvent::Entry(entry));
        }
        log.unwritten.waiting.push(flushed);
        let shared = self.0.clone();
        // A failure reaches openraft through `flushed`.
        tokio::task::spawn_blocking(move || shared.flush(&mut lock(&shared.journal)));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.write(JournalEvent::Truncation(last.next_index()))
            .await
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        lock(&self.0.log).purge(Some(last));
        Ok(())
    }
}

impl RaftStateMachine<RaftTypes> for RaftStore {
    type SnapshotData = MetadataBatch;
    type SnapshotBuilder = Self;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogId>, StoredMembershipOf<RaftTypes>)> {
        let meta = lock(&self.0.applied).meta.clone();
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<RaftTypes>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            lock(&self.0.applied).apply(entry)?;
            if let Some(responder) = responder {
                responder.send(());
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMeta,
        snapshot: MetadataBatch,
    ) -> io::Result<()> {
        let snapshot = Snapshot {
            meta: meta.clone(),
            snapshot,
        };
        let applied = AppliedState::restore(&self.0.empty, &snapshot)?;
        self.save(snapshot).await?;
        *lock(&self.0.applied) = applied;
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(lock(&self.0.log).snapshot.clone())
    }
}

impl RaftSnapshotBuilder<RaftTypes> for RaftStore {
    type SnapshotData = MetadataBatch;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let AppliedState { meta, image } = lock(&self.0.applied).clone();
        let records = tokio::task::spawn_blocking(move || image.to_records()).await?;
        let snapshot = Snapshot {
            meta,
            snapshot: MetadataBatch(records.into()),
        };
        // An error would stop Raft, and the old journal still has every entry in the snapshot.
        if let Err(error) = self.save(snapshot.clone()).await {
            tracing::warn!("the metadata file could not be compacted: {error}");
        }
        Ok(snapshot)
    }
}
