//! The parked fetches of one partition, and the liveness of the followers among them.

use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use super::env::FixedSet;
use crate::protocol::{NodeId, Offset};

/// When a follower last fetched. All partitions of its fetch session share one, so a fetch shows
/// that the follower is alive without reading the idle ones.
#[derive(Clone, Default)]
pub struct LastFetchTime(Arc<AtomicI64>);

impl LastFetchTime {
    pub fn set(&self, steady_ms: i64) {
        self.0.store(steady_ms, Relaxed);
    }

    fn get(&self) -> i64 {
        self.0.load(Relaxed)
    }
}

/// A follower's fetch session that includes this partition.
struct FollowerSession<W> {
    follower: NodeId,
    waker: W,
    last_fetch: LastFetchTime,
    log_start: Offset,
    is_parked: bool,
}

/// Each wake-up is one-shot: a fetch that still waits afterwards has to park again.
pub(super) struct FetchWatchers<W> {
    consumers: FixedSet<W>,
    followers: Vec<FollowerSession<W>>,
}

impl<W> Default for FetchWatchers<W> {
    fn default() -> Self {
        Self {
            consumers: FixedSet::default(),
            followers: Vec::new(),
        }
    }
}

impl<W: Copy + Eq + Hash> FetchWatchers<W> {
    pub fn park_consumer(&mut self, waker: W) {
        self.consumers.insert(waker);
    }

    pub fn set_follower_parked(&mut self, waker: W, is_parked: bool) {
        if let Some(session) = self.followers.iter_mut().find(|it| it.waker == waker) {
            session.is_parked = is_parked;
        }
    }

    /// Registers a follower's session. True if it is new, or the follower's log start has moved.
    pub fn note_follower(
        &mut self,
        follower: NodeId,
        waker: W,
        last_fetch: &LastFetchTime,
        log_start: Offset,
    ) -> bool {
        let is_same = |it: &FollowerSession<W>| {
            (it.waker, it.log_start) == (waker, log_start)
                && Arc::ptr_eq(&it.last_fetch.0, &last_fetch.0)
        };
        if self.followers.iter().any(is_same) {
            return false;
        }
        self.followers.retain(|it| it.waker != waker);
        self.followers.push(FollowerSession {
            follower,
            waker,
            last_fetch: last_fetch.clone(),
            log_start,
            is_parked: false,
        });
        true
    }

    /// If the waker was a follower's, gives that follower and the time of its last fetch.
    pub fn remove(&mut self, waker: W) -> Option<(NodeId, i64)> {
        self.consumers.remove(&waker);
        let index = self.followers.iter().position(|it| it.waker == waker)?;
        let session = self.followers.swap_remove(index);
        Some((session.follower, session.last_fetch.get()))
    }

    /// For each follower's session, the follower and the time of its last fetch.
    pub fn last_fetches(&self) -> impl Iterator<Item = (NodeId, i64)> {
        (self.followers.iter()).map(|it| (it.follower, it.last_fetch.get()))
    }

    /// The follower's log start, if it has fetched since that time.
    pub fn log_start_of(&self, follower: NodeId, since_ms: i64) -> Option<Offset> {
        let is_current =
            |it: &&FollowerSession<W>| it.follower == follower && it.last_fetch.get() >= since_ms;
        self.followers
            .iter()
            .rfind(is_current)
            .map(|it| it.log_start)
    }

    pub fn wake_consumers(&mut self, wake: impl FnMut(W)) {
        if !self.consumers.is_empty() {
            self.consumers.drain().for_each(wake);
        }
    }

    pub fn wake_followers(&mut self, mut wake: impl FnMut(W)) {
        for session in &mut self.followers {
            if std::mem::take(&mut session.is_parked) {
                wake(session.waker);
            }
        }
    }
}
