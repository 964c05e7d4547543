//! A share consumer (KIP-932), in two engines that can be driven independently.
//!
//! [`ShareMember`] sends heartbeats to the group coordinator, which says what to fetch.
//! [`ShareFetcher`] keeps a share session with the leader of each of those partitions. An
//! assignment is not exclusive, so nothing is ever revoked: the records that a member has acquired
//! stay its own until it acknowledges them, their locks expire, or the share session ends.

mod acknowledgements;
mod fetcher;
mod member;
mod read;
mod session;

use std::collections::BTreeSet;
use std::time::Instant;

use uuid::Uuid;

pub(crate) use self::acknowledgements::AcknowledgementOutcome;
pub(in crate::client) use self::acknowledgements::Acquisition;
pub(in crate::client) use self::fetcher::ShareFetcher;
pub(in crate::client) use self::member::ShareMember;
use super::Poller;
use crate::client::{AcknowledgeType, Error, Record, ShareConfig};

/// Partitions, by the ids of their topics.
type Assignment = BTreeSet<(Uuid, i32)>;

/// Makes the two engines of one consumer, which share a member id.
pub(in crate::client) fn engines(
    poller: &mut Poller,
    member_poller: Option<&mut Poller>,
    config: ShareConfig,
) -> Result<(ShareMember, ShareFetcher), Error> {
    config.check()?;
    let member_id = Uuid::new_v4().to_string();
    let fetcher = ShareFetcher::new(poller, config.clone(), &member_id)?;
    let member = ShareMember::new(member_poller.unwrap_or(poller), config, &member_id)?;
    Ok((member, fetcher))
}

/// A member and its fetcher on one thread, which accepts every record that it reads.
pub(crate) struct ShareEngine {
    member: ShareMember,
    fetcher: ShareFetcher,
}

impl ShareEngine {
    pub(crate) fn new(
        poller: &mut Poller,
        config: ShareConfig,
        topic: &str,
    ) -> Result<Self, Error> {
        let (mut member, mut fetcher) = engines(poller, None, config)?;
        let topics = BTreeSet::from([topic.to_owned()]);
        fetcher.subscribe(&topics)?;
        member.subscribe(topics);
        Ok(Self { member, fetcher })
    }

    pub(crate) fn drive(&mut self, poller: &mut Poller, now: Instant) {
        self.member.drive(poller, now);
        self.member.check_in(&mut self.fetcher, now);
        self.fetcher.drive(poller, now);
    }

    /// Whether to acquire records. At first it does not.
    pub(crate) fn set_fetching(&mut self, fetches: bool) {
        self.fetcher.set_fetching(fetches);
    }

    /// Visits the acquired records of one batch, and accepts them. Returns false if none is buffered.
    pub(crate) fn read_batch(
        &mut self,
        now: Instant,
        visit: impl FnMut(Record<'_>),
    ) -> Result<bool, Error> {
        self.fetcher.read_batch(now, AcknowledgeType::Accept, visit)
    }

    pub(crate) fn take_outcome(&mut self) -> Option<AcknowledgementOutcome> {
        self.fetcher.take_outcome()
    }

    pub(crate) fn assigned_count(&self) -> usize {
        self.fetcher.assigned_count()
    }

    /// An error that a retry is unlikely to fix. It is reported once.
    pub(crate) fn take_error(&mut self) -> Option<Error> {
        self.fetcher.take_error()
    }

    /// Closes the share sessions and leaves. Drive it until [`Self::has_left`].
    pub(crate) fn leave(&mut self) {
        self.fetcher.close();
        self.member.close();
    }

    pub(crate) fn has_left(&self) -> bool {
        self.fetcher.is_closed() && self.member.has_left()
    }
}
