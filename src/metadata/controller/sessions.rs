//! Broker sessions: when each expires without a heartbeat, and which image the broker has applied.

use std::collections::BTreeMap;

use crate::metadata::{ClusterImage, ImageVersion};
use crate::protocol::NodeId;

#[derive(Debug, Default)]
struct BrokerSession {
    expires_ms: i64,
    applied: ImageVersion,
    /// The first image in which this broker, which is shutting down, leads nothing.
    shutdown_version: Option<ImageVersion>,
}

#[derive(Debug)]
pub(super) struct BrokerSessions {
    by_node: BTreeMap<NodeId, BrokerSession>,
    timeout_ms: i64,
    /// When the controller last handled a command or a tick.
    last_active_ms: i64,
}

impl BrokerSessions {
    pub fn new(image: &ClusterImage, now_ms: i64) -> Self {
        let mut sessions = Self {
            by_node: BTreeMap::new(),
            timeout_ms: image.local().broker_session_timeout_ms,
            last_active_ms: now_ms,
        };
        for broker in image.brokers().filter(|broker| !broker.is_fenced()) {
            sessions.begin(broker.id, now_ms);
        }
        sessions
    }

    /// Extends the sessions by any time in which the controller was paused or blocked in an fsync,
    /// and so received no heartbeats. The quorum's clock also caps long steps, so in a broker this
    /// matters only for very short sessions. The simulator's clock has no such cap.
    pub fn advance(&mut self, image: &ClusterImage, now_ms: i64) {
        let (then_ms, gap_ms) = (self.last_active_ms, now_ms - self.last_active_ms);
        self.last_active_ms = now_ms;
        if gap_ms > self.timeout_ms / 2 && image.has_several_brokers() {
            let sessions = self.by_node.values_mut();
            for session in sessions.filter(|session| session.expires_ms > then_ms) {
                session.expires_ms += gap_ms;
            }
        }
    }

    /// The next session expiry, or sooner: the controller can detect its own pauses only if it
    /// ticks often.
    pub fn next_deadline_ms(&self, image: &ClusterImage, ticked_ms: i64) -> i64 {
        let unfenced = image.brokers().filter(|broker| !broker.is_fenced());
        unfenced
            .filter_map(|broker| Some(self.by_node.get(&broker.id)?.expires_ms))
            // A fencing that could not be committed is retried at the normal tick interval.
            .filter(|&expires_ms| expires_ms > ticked_ms)
            .fold(ticked_ms + (self.timeout_ms / 8).max(1), i64::min)
    }

    pub fn begin(&mut self, node: NodeId, now_ms: i64) {
        self.end(node);
        self.renew(node, ImageVersion::default(), now_ms);
    }

    pub fn renew(&mut self, node: NodeId, applied: ImageVersion, now_ms: i64) {
        let session = self.by_node.entry(node).or_default();
        session.expires_ms = now_ms + self.timeout_ms;
        session.applied = session.applied.max(applied);
    }

    pub fn shorten(&mut self, node: NodeId, now_ms: i64) {
        if let Some(session) = self.by_node.get_mut(&node) {
            session.expires_ms = session.expires_ms.min(now_ms + self.timeout_ms / 2);
        }
    }

    pub fn end(&mut self, node: NodeId) {
        self.by_node.remove(&node);
    }

    pub fn is_live(&self, node: NodeId, now_ms: i64) -> bool {
        let session = self.by_node.get(&node);
        session.is_some_and(|session| session.expires_ms > now_ms)
    }

    /// Whether `node` and every active broker have applied the first image in which `node` leads
    /// nothing. That image is `version`, unless an earlier call gave one.
    pub fn all_know_of_shutdown(
        &mut self,
        image: &ClusterImage,
        node: NodeId,
        version: ImageVersion,
    ) -> bool {
        let session = self.by_node.entry(node).or_default();
        let version = *session.shutdown_version.get_or_insert(version);
        session.applied >= version && self.applied_by_all(image) >= version
    }

    /// The newest image that every active broker has applied.
    pub fn applied_by_all(&self, image: &ClusterImage) -> ImageVersion {
        let active = image.brokers().filter(|broker| broker.is_active());
        let applied = active.map(|broker| self.by_node.get(&broker.id).map(|it| it.applied));
        let oldest = applied.map(Option::unwrap_or_default).min();
        oldest.unwrap_or(ImageVersion(u64::MAX))
    }
}
