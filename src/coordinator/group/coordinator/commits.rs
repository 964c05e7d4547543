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

use super::{AfterGroupWrite, GroupCoordinator};
use crate::coordinator::group::offsets::{GroupOffsets, OffsetKey, OffsetQuery, plan_commit};
use crate::coordinator::group::record::GroupRecord;
use crate::coordinator::group::writes::{GroupWrite, WriteKind};
use crate::coordinator::{Now, ProducerIdAndEpoch, ReplySender, TopicLookup, answer, own};
use crate::protocol::batch::Marker;
use crate::protocol::{ErrorCode, ProducerId};

/// Guards a TxnOffsetCommit while the transaction coordinator verifies the producer. Get it before
/// the verification, and pass it with the commit.
///
/// A marker of that producer, or a reload, invalidates the guard. The verification may then refer
/// to a transaction that has ended, and the commit would open a hanging transaction.
#[derive(Clone)]
pub struct TxnCommitGuard {
    producer: ProducerIdAndEpoch,
    token: Arc<()>,
}

#[derive(Default)]
pub(super) struct OpenTransactions {
    /// What each open transaction has written, by group.
    open: HashMap<ProducerId, BTreeMap<StrBytes, BTreeSet<OffsetKey>>>,
    tokens: HashMap<ProducerId, Weak<()>>,
}

impl OpenTransactions {
    pub fn drop_unused_guards(&mut self) {
        self.tokens.retain(|_, token| token.strong_count() > 0);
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
        if let Some(consumer_group) = group.and_then(|group| group.consumer_group.as_ref()) {
            consumer_group.validate_fetch(fetch.member_id.as_ref(), fetch.member_epoch)?;
        }
        let offsets = group.map_or(GroupOffsets::NONE, |group| &group.offsets);
        Ok(offsets.fetch(fetch, topics))
    }

    pub fn txn_commit_guard(&mut self, producer: ProducerIdAndEpoch) -> TxnCommitGuard {
        let known = self.transactions.tokens.entry(producer.id).or_default();
        let token = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&token);
        TxnCommitGuard { producer, token }
    }

    /// Queues a transaction marker behind all earlier writes. `reply` gets the partition's error
    /// unmapped.
    pub fn write_marker(&mut self, marker: Marker, reply: ReplySender<()>) {
        self.transactions.tokens.remove(&marker.producer_id);
        let (kind, then) = (
            WriteKind::Marker(marker),
            AfterGroupWrite::MarkerWritten(reply),
        );
        // Only records can make a write too large.
        let _ = (self.writes).push(GroupWrite::new(
            &StrBytes::default(),
            kind,
            Vec::new(),
            then,
        ));
    }

    /// Applies a record of a transactional batch. Such batches hold only offsets.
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

    /// Applies a transaction marker.
    pub fn replay_marker(&mut self, producer: ProducerId, commit: bool) {
        for (id, keys) in self.transactions.open.remove(&producer).unwrap_or_default() {
            if let Some(group) = self.groups.get_mut(&id) {
                let topics = BTreeSet::from_iter(keys.iter().map(|(topic, _)| topic.clone()));
                group.offsets.end_transaction(producer, keys, commit);
                for topic in &topics {
                    self.topic_index.update(topic, &id, &group.offsets);
                }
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
        let allowed = self.validate_commit(id, request, Some(version), now);
        let (records, response) = plan_commit(request, allowed, &self.settings, now);
        self.write(
            id,
            records,
            AfterGroupWrite::Committed(response, reply),
            now,
        );
    }

    pub(super) fn commit_in_transaction(
        &mut self,
        id: &StrBytes,
        request: &OffsetCommitRequest,
        guard: &TxnCommitGuard,
        reply: ReplySender<OffsetCommitResponse>,
        now: Now<'_>,
    ) {
        let token = self.transactions.tokens.get(&guard.producer.id);
        if !token.is_some_and(|token| token.ptr_eq(&Arc::downgrade(&guard.token))) {
            return answer(reply, Err(ErrorCode::ConcurrentTransactions));
        }
        // The member is optional in TxnOffsetCommit, and old versions have no fields for it.
        let omits_member = request.generation_id_or_member_epoch < 0
            && request.member_id.is_empty()
            && request.group_instance_id.is_none();
        let allowed = match omits_member && !self.is_share_group(id) {
            true => self.check_group_limit(id),
            false => self.validate_commit(id, request, None, now),
        };
        let (records, response) = plan_commit(request, allowed, &self.settings, now);
        let kind = WriteKind::Transactional(guard.producer);
        self.submit(
            GroupWrite::new(
                id,
                kind,
                records,
                AfterGroupWrite::Committed(response, reply),
            ),
            now,
        );
    }

    /// `version` is OffsetCommit's, or `None` in a transaction.
    fn validate_commit(
        &mut self,
        id: &StrBytes,
        request: &OffsetCommitRequest,
        version: Option<i16>,
        now: Now<'_>,
    ) -> Result<(), ErrorCode> {
        match self.groups.get_mut(id) {
            Some(group) if group.share_group.is_some() => Err(ErrorCode::GroupIdNotFound),
            Some(group) => match &group.consumer_group {
                Some(consumer_group) => {
                    consumer_group.validate_commit(request, version, now.topics)
                }
                None => (group.classic).validate_commit(request, version.is_none(), now),
            },
            None if request.generation_id_or_member_epoch < 0 => self.check_group_limit(id),
            None if version.is_none_or(|version| version >= 9) => Err(ErrorCode::GroupIdNotFound),
            None => Err(ErrorCode::IllegalGeneration),
        }
    }
}
