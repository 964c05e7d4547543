//! Shared by the admin handlers: rejecting duplicates, submitting commands to the controller, and
//! building response fields.

mod mutations;
mod settings;

use std::borrow::Cow;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::messages::BrokerId;
use kafka_protocol::protocol::StrBytes;

pub(super) use self::mutations::{Charge, submit_mutations};
pub(super) use self::settings::{ConfigResource, ResourceEdits, alter, kinds, required, resource};
use super::{RequestContext, audit};
use crate::metadata::{ClusterImage, Command, Outcome, Refusal, Topic, TopicSummary};
use crate::protocol::{ErrorCode, NodeId, PartitionId};
use crate::runtime;

/// How long a response waits for the other brokers to apply its change. The change is committed either way.
const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_PROPAGATION_BACKOFF: Duration = Duration::from_millis(32);

pub(super) fn string(text: impl Into<String>) -> StrBytes {
    StrBytes::from_string(text.into())
}

pub(super) fn config_text(text: Cow<'static, str>) -> StrBytes {
    match text {
        Cow::Borrowed(text) => StrBytes::from_static_str(text),
        Cow::Owned(text) => string(text),
    }
}

pub(super) fn to_wire(nodes: &[NodeId]) -> Vec<BrokerId> {
    nodes.iter().map(|node| BrokerId(node.0)).collect()
}

pub(super) fn from_wire(brokers: &[BrokerId]) -> Vec<NodeId> {
    brokers.iter().map(|broker| NodeId(broker.0)).collect()
}

/// The error for a missing topic: an invalid name, or an unknown topic.
pub(super) fn not_found(name: &str) -> Refusal {
    crate::metadata::check_topic_name(name)
        .err()
        .unwrap_or_else(Refusal::unknown_topic)
}

pub(super) fn find_topic<'a>(
    image: &'a ClusterImage,
    name: &str,
) -> Result<&'a Arc<Topic>, Refusal> {
    image.topic(name).ok_or_else(|| not_found(name))
}

/// Does not check the index: the controller does.
pub(super) fn find_partition(
    image: &ClusterImage,
    name: &str,
    index: i32,
) -> Result<PartitionId, Refusal> {
    let topic = image.topic(name).ok_or_else(Refusal::unknown_topic)?.id;
    Ok(PartitionId { topic, index })
}

/// The error code and message of one item's reply.
pub(super) fn error_fields<T>(result: &Result<T, Refusal>) -> (i16, Option<StrBytes>) {
    match result {
        Ok(_) => (0, None),
        Err(refusal) => (refusal.code.code(), Some(string(&*refusal.message))),
    }
}

pub(super) fn invalid_request(message: impl Into<String>) -> Refusal {
    Refusal::new(ErrorCode::InvalidRequest, message)
}

pub(super) fn denied(code: ErrorCode) -> Refusal {
    Refusal::new(code, "No ACL allows this.")
}

/// A denial by a broker that has no authorizer, and so no ACLs.
pub(super) fn needs_super_user(code: ErrorCode) -> Refusal {
    Refusal::new(
        code,
        "Without an authorizer, this takes a user in super.users.",
    )
}

/// Refuses a change that a node of an earlier release could not read.
pub(super) fn require_format_2(cx: &RequestContext) -> Result<(), Refusal> {
    let problem = "This needs every node upgraded, and all of them running at once since.";
    (cx.shard.image().has_format_2().then_some(()))
        .ok_or_else(|| Refusal::new(ErrorCode::UnsupportedVersion, problem))
}

/// The credential APIs report a duplicate as DUPLICATE_RESOURCE.
pub(super) fn as_duplicate(refusal: Refusal) -> Refusal {
    Refusal::new(ErrorCode::DuplicateResource, refusal.message)
}

/// The first item with each key, in order. An item whose key is repeated is paired with an error,
/// since the request is ambiguous.
pub(super) fn reject_duplicates<T, K: Hash + Eq>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<(T, Result<(), Refusal>)> {
    let mut positions = HashMap::new();
    let mut firsts: Vec<(T, Result<(), Refusal>)> = Vec::new();
    for item in items {
        match positions.entry(key(&item)) {
            Entry::Vacant(entry) => {
                entry.insert(firsts.len());
                firsts.push((item, Ok(())));
            }
            Entry::Occupied(entry) => {
                firsts[*entry.get()].1 = Err(invalid_request("The request names this twice."));
            }
        }
    }
    firsts
}

/// Submits `command` to the controller. The client's next request may go to any broker, so this waits,
/// up to a timeout, until every active broker has applied the change.
pub(super) async fn submit(cx: &RequestContext, command: Command) -> Result<Outcome, Refusal> {
    let outcome = match audit::submit(cx, command).await {
        Ok(Outcome::Refused(refusal)) => return Err(refusal),
        Ok(outcome) => outcome,
        Err(error) => return Err(Refusal::new(error.code(), error.to_string())),
    };
    let image = cx.shard.image();
    if image.has_several_brokers() {
        let (deadline, mut pause) = (
            Instant::now() + PROPAGATION_TIMEOUT,
            Duration::from_millis(1),
        );
        let control = &cx.shard.node.control;
        while let Ok((Outcome::Applied(applied), _)) =
            runtime::bridge(control.submit(Command::AskProgress)).await
            && applied < image.version()
            && Instant::now() < deadline
        {
            runtime::sleep(pause).await;
            pause = MAX_PROPAGATION_BACKOFF.min(2 * pause);
        }
    }
    Ok(outcome)
}

/// Submits the items that have no error yet to the controller, as one command. Returns a
/// result for every item, in order.
pub(super) async fn submit_each<I, T: Clone>(
    cx: &RequestContext,
    items: Vec<Result<I, Refusal>>,
    command: impl FnOnce(Vec<I>) -> Command,
    results_of: fn(Outcome) -> Vec<Result<T, Refusal>>,
) -> Vec<Result<T, Refusal>> {
    let mut accepted = Vec::new();
    let refusals = items
        .into_iter()
        .map(|item| item.map(|item| accepted.push(item)));
    let refusals: Vec<_> = refusals.collect();
    let count = accepted.len();
    let mut decided = match count {
        0 => Vec::new(),
        _ => match submit(cx, command(accepted)).await {
            Ok(outcome) => results_of(outcome),
            Err(refusal) => vec![Err(refusal); count],
        },
    }
    .into_iter();
    let mut next = || {
        decided
            .next()
            .expect("the controller answers every item of a command")
    };
    refusals
        .into_iter()
        .map(|refusal| refusal.and_then(|()| next()))
        .collect()
}

/// [`submit_each`] for a command on topics.
pub(super) async fn submit_topics<I>(
    cx: &RequestContext,
    items: Vec<Result<I, Refusal>>,
    command: impl FnOnce(Vec<I>) -> Command,
) -> Vec<Result<TopicSummary, Refusal>> {
    submit_each(cx, items, command, |outcome| match outcome {
        Outcome::Topics(results) => results,
        _ => Vec::new(),
    })
    .await
}

/// [`submit_each`] for a command on partitions.
pub(super) async fn submit_partitions<I>(
    cx: &RequestContext,
    items: Vec<Result<I, Refusal>>,
    command: impl FnOnce(Vec<I>) -> Command,
) -> Vec<Result<(), Refusal>> {
    submit_each(cx, items, command, |outcome| match outcome {
        Outcome::Partitions(results) => results,
        _ => Vec::new(),
    })
    .await
}

/// [`submit_each`] for a command on settings, users, quotas or new ACLs.
pub(super) async fn submit_changes<I>(
    cx: &RequestContext,
    items: Vec<Result<I, Refusal>>,
    command: impl FnOnce(Vec<I>) -> Command,
) -> Vec<Result<(), Refusal>> {
    submit_each(cx, items, command, |outcome| match outcome {
        Outcome::Configs(results) => results,
        _ => Vec::new(),
    })
    .await
}
