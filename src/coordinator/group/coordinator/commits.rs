//! Committing and fetching offsets, in transactions too.
//!
//! The markers of this partition pass through the same queue as its other writes, so offsets in
//! memory change in the order in which a load would replay them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use kafka_protocol::messages::offset_fetch_response::OffsetFetchResponseTopics;
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};
use kafka_protocol::protocol::StrBytes;

use super::{GroupCoordinator, Then};
use crate::coordinator::group::offsets::{Key, OffsetQuery, Offsets, plan_commit};
use crate::coordinator::group::record::GroupRecord;
use crate::coordinator::group::writes::{Kind, Write};
use crate::coordinator::{Now, ProducerIdAndEpoch, ReplySender, TopicLookup, answer, own};
use crate::protocol::batch::Marker;
use crate::protocol::{ErrorCode, ProducerId};

/// Taken before the transaction coordinator is asked whether a producer may commit, and shown
/// after. It lapses if a marker of that producer comes in between, or if the partition is loaded
/// afresh: the answer may then be about a transaction that has ended, and nothing would end another.
#[derive(Clone)]
pub struct TxnCommitGuard {
    producer: ProducerIdAndEpoch,
    seal: Arc<()>,
}

#[derive(Default)]
pub(super) struct Transactions {
    /// What each open transaction has written, by group.
    open: HashMap<ProducerId, BTreeMap<StrBytes, BTreeSet<Key>>>,
    seals: HashMap<ProducerId, Weak<()>>,
}

impl Transactions {
    pub fn forget_unused_tickets(&mut self) {
        self.seals.retain(|_, seal| seal.strong_count() > 0);
    }
}

impl GroupCoordinator {
    pub fn fetch_offsets(
        &self,
        id: &StrBytes,
        fetch: &OffsetQuery,
        topics: &dyn TopicLookup,
    ) -> Result<Vec<OffsetFetchResponseTopics>, ErrorCode> {
        let group = self.groups.get(id);
        if let Some(consumers) = group.and_then(|group| group.consumers.as_ref()) {
            consumers.admit_fetch(fetch.member_id.as_ref(), fetch.member_epoch)?;
        }
        let offsets = group.map_or(Offsets::NONE, |group| &group.offsets);
        Ok(offsets.fetch(fetch, topics))
    }

    pub fn txn_commit_guard(&mut self, producer: ProducerIdAndEpoch) -> TxnCommitGuard {
        let known = self.transactions.seals.entry(producer.id).or_default();
        let seal = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&seal);
        TxnCommitGuard { producer, seal }
    }

    /// Ends a transaction, after every write so far. An error is the partition's own.
    pub fn write_marker(&mut self, marker: Marker, reply: ReplySender<()>) {
        self.transactions.seals.remove(&marker.producer_id);
        let (kind, then) = (Kind::Marker(marker), Then::Marked(reply));
        // Only records can make a write too large.
        let _ = (self.writes).push(Write::new(&StrBytes::default(), kind, Vec::new(), then));
    }

    /// Takes the log's next record, from a transactional batch. Those hold nothing but offsets.
    pub fn replay_pending(&mut self, producer: ProducerId, id: &StrBytes, record: GroupRecord) {
        if let GroupRecord::Offset {
            topic,
            partition,
            value: Some(value),
        } = record
        {
            let (groups, key) = (self.transactions.open.entry(producer), (topic, partition));
            (groups.or_default().entry(own(id)).or_default()).insert(key.clone());
            self.group(id).offsets.set_pending(producer, key, value);
        }
    }

    /// Takes the log's next marker.
    pub fn replay_marker(&mut self, producer: ProducerId, commit: bool) {
        for (id, keys) in self.transactions.open.remove(&producer).unwrap_or_default() {
            if let Some(group) = self.groups.get_mut(&id) {
                group.offsets.end_transaction(producer, keys, commit);
            }
        }
    }

    pub(super) fn commit(
        &mut self,
        id: &StrBytes,
        request: &OffsetCommitRequest,
        version: i16,
        reply: ReplySender<OffsetCommitResponse>,
        now: Now<'_>,
    ) {
        let allowed = self.admit_commit(id, request, Some(version), now);
        let (records, response) = plan_commit(request, allowed, &self.settings, now);
        self.write(id, records, Then::Committed(response, reply), now);
    }

    pub(super) fn commit_in_transaction(
        &mut self,
        id: &StrBytes,
        request: &OffsetCommitRequest,
        ticket: &TxnCommitGuard,
        reply: ReplySender<OffsetCommitResponse>,
        now: Now<'_>,
    ) {
        let seal = self.transactions.seals.get(&ticket.producer.id);
        if !seal.is_some_and(|seal| seal.ptr_eq(&Arc::downgrade(&ticket.seal))) {
            return answer(reply, Err(ErrorCode::ConcurrentTransactions));
        }
        // A producer may leave the member out, and old versions have no room for it.
        let names_nobody = request.generation_id_or_member_epoch < 0
            && request.member_id.is_empty()
            && request.group_instance_id.is_none();
        let allowed = match names_nobody {
            true => self.check_room(id),
            false => self.admit_commit(id, request, None, now),
        };
        let (records, response) = plan_commit(request, allowed, &self.settings, now);
        let kind = Kind::Transactional(ticket.producer);
        self.submit(
            Write::new(id, kind, records, Then::Committed(response, reply)),
            now,
        );
    }

    /// `version` is OffsetCommit's, or `None` in a transaction.
    fn admit_commit(
        &mut self,
        id: &StrBytes,
        request: &OffsetCommitRequest,
        version: Option<i16>,
        now: Now<'_>,
    ) -> Result<(), ErrorCode> {
        match self.groups.get_mut(id) {
            Some(group) => match &group.consumers {
                Some(consumers) => consumers.admit_commit(request, version, now.topics),
                None => (group.classic).admit_commit(request, version.is_none(), now),
            },
            None if request.generation_id_or_member_epoch < 0 => self.check_room(id),
            None if version.is_none_or(|version| version >= 9) => Err(ErrorCode::GroupIdNotFound),
            None => Err(ErrorCode::IllegalGeneration),
        }
    }
}
