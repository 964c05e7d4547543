//! Explains a group's rebalances and expired members, for the log and the metrics.
//!
//! A group does not know its own id. So it collects its [`Activity`] during an event, and the
//! coordinator reports that afterwards.

use std::fmt;

use kafka_protocol::protocol::StrBytes;

use super::record::consumer::MemberProfile;
use crate::coordinator::{CoordinatorEvent, GroupType, RebalanceCause};
use crate::log_text::quoted;
use crate::log_throttle::{LogThrottle, log_if_admitted};

/// One group's share of its coordinator's lines is small, so that it cannot hide the other groups'.
type GroupThrottle = LogThrottle<30>;
pub(super) type CoordinatorThrottle = LogThrottle<300>;

/// What an operator needs to find a member's process.
#[derive(Clone, Copy)]
pub(super) struct MemberName<'a> {
    pub id: &'a str,
    pub instance_id: Option<&'a str>,
    pub client_id: &'a str,
    pub client_host: &'a str,
}

impl MemberProfile {
    pub(super) fn name<'a>(&'a self, id: &'a str) -> MemberName<'a> {
        MemberName {
            id,
            instance_id: self.instance_id.as_deref(),
            client_id: &self.client_id,
            client_host: &self.client_host,
        }
    }
}

impl fmt::Display for MemberName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "member {} (", quoted(self.id))?;
        if let Some(instance_id) = self.instance_id {
            write!(f, "instance {}, ", quoted(instance_id))?;
        }
        let host = self.client_host.trim_start_matches('/');
        write!(f, "client {} at {host})", quoted(self.client_id))
    }
}

/// The timeout that a member has missed.
#[derive(Clone, Copy)]
pub(super) enum Timeout {
    /// With its length in milliseconds.
    Session(i64),
    /// With what the member has failed to do, and the length.
    Rebalance(&'static str, i64),
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Session(ms) => {
                write!(f, "sent no heartbeat within its session timeout of {ms} ms")
            }
            Self::Rebalance(step, ms) => {
                write!(f, "did not {step} within the rebalance timeout of {ms} ms")
            }
        }
    }
}

/// Why a group rebalances.
pub(super) struct Reason {
    cause: RebalanceCause,
    text: String,
}

impl Reason {
    pub fn joined(member: MemberName<'_>) -> Self {
        Self::of_member(RebalanceCause::Joined, member, "joined")
    }

    pub fn left(member: MemberName<'_>) -> Self {
        Self::of_member(RebalanceCause::Left, member, "left")
    }

    pub fn resubscribed(member: MemberName<'_>) -> Self {
        Self::of_member(
            RebalanceCause::Subscription,
            member,
            "changed its subscription",
        )
    }

    pub fn topics_changed() -> Self {
        let text = "its topics, or their assignable partitions, have changed".to_owned();
        let cause = RebalanceCause::Topics;
        Self { cause, text }
    }

    pub fn other(text: impl Into<String>) -> Self {
        let (cause, text) = (RebalanceCause::Other, text.into());
        Self { cause, text }
    }

    pub fn of_member(
        cause: RebalanceCause,
        member: MemberName<'_>,
        what: impl fmt::Display,
    ) -> Self {
        let text = format!("{member} {what}");
        Self { cause, text }
    }

    /// Adds the reason that JoinGroup and LeaveGroup may carry (KIP-800).
    pub fn with_clients_reason(mut self, given: &Option<StrBytes>) -> Self {
        if let Some(given) = given.as_ref().filter(|it| !it.is_empty()) {
            self.text += &format!("; the client's reason: {}", quoted(given));
        }
        self
    }

    /// One reason for members that are removed together. It names the first.
    pub fn of_all(reasons: Vec<Self>) -> Option<Self> {
        let count = reasons.len();
        let mut first = reasons.into_iter().next()?;
        if count > 1 {
            first.text += &format!("; {count} members are gone in all");
        }
        Some(first)
    }
}

#[derive(Default)]
pub(super) struct Activity {
    /// Those that have yet to be logged, each with any event for the metrics.
    lines: Vec<(String, Option<CoordinatorEvent>)>,
    throttle: GroupThrottle,
}

impl Activity {
    /// `epoch` is the generation or the group epoch that the rebalance leads to.
    pub fn rebalance(&mut self, group_type: GroupType, epoch: i32, reason: Reason) {
        let unit = match group_type {
            GroupType::Classic => "generation",
            GroupType::Consumer | GroupType::Share => "epoch",
        };
        let line = format!("rebalances to {unit} {epoch}, because {}", reason.text);
        let event = CoordinatorEvent::Rebalanced(group_type, reason.cause);
        self.lines.push((line, Some(event)));
    }

    /// Returns the reason for the rebalance that may follow.
    pub fn expire(&mut self, member: MemberName<'_>, timeout: Timeout) -> Reason {
        let line = format!("expires {member}, which {timeout}");
        self.lines
            .push((line, Some(CoordinatorEvent::MemberExpired)));
        Reason::of_member(RebalanceCause::Expired, member, timeout)
    }

    /// The end of a classic group's rebalance.
    pub fn stable(&mut self, generation: i32, members: usize, took_ms: i64) {
        let line = format!(
            "is stable in generation {generation} with {members} member(s), after {took_ms} ms"
        );
        self.lines.push((line, None));
    }

    /// Logs the lines, and moves their events to `events`.
    pub fn report(
        &mut self,
        group: &str,
        events: &mut Vec<CoordinatorEvent>,
        of_coordinator: &CoordinatorThrottle,
        now_ms: i64,
    ) {
        for (line, event) in std::mem::take(&mut self.lines) {
            let admitted = (self.throttle.admit_at(now_ms))
                .and_then(|own| Some(own + of_coordinator.admit_at(now_ms)?));
            log_if_admitted!(admitted, info, "group {} {line}", quoted(group));
            events.extend(event);
        }
    }
}
