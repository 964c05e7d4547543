//! The `controller_mutation_rate` quota, on the partitions that a client creates and deletes.

use super::submit_topics;
use crate::metadata::{Command, MAX_NEW_PARTITIONS, Refusal, TopicSummary};
use crate::protocol::ErrorCode;
use crate::security::quota::QuotaKind;
use crate::server::api::RequestContext;

/// How a request counts against the quota.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Charge {
    /// It only validates.
    Nothing,
    /// It is carried out in any case, and the client is then throttled.
    Throttle,
    /// While the client is over its quota, its items are refused.
    Refuse,
}

impl Charge {
    /// `first_version` is the one that introduced THROTTLING_QUOTA_EXCEEDED to the API.
    pub fn of(cx: &RequestContext, first_version: i16, validate_only: bool) -> Self {
        match cx.version >= first_version {
            _ if validate_only => Self::Nothing,
            true => Self::Refuse,
            false => Self::Throttle,
        }
    }
}

/// [`submit_topics`] within the client's quota. An item that fails costs nothing.
pub async fn submit_mutations<I>(
    cx: &RequestContext,
    charge: Charge,
    mut items: Vec<Result<I, Refusal>>,
    partitions_of: impl Fn(&I) -> usize,
    command: impl FnOnce(Vec<I>) -> Command,
) -> Vec<Result<TopicSummary, Refusal>> {
    let (tracker, kind) = (&cx.shard.node.quota_tracker, QuotaKind::Mutations);
    let quota = tracker.resolve(
        cx.shard.image().quotas(),
        kind,
        cx.principal.name(),
        &cx.client_id,
    );
    let Some(quota) = quota.filter(|_| charge != Charge::Nothing) else {
        return submit_topics(cx, items, command).await;
    };
    let record = |partitions: f64| tracker.record(kind, quota, partitions);
    let charged = Vec::from_iter(items.iter_mut().map(|item| {
        let size = item
            .as_ref()
            .map_or(0, &partitions_of)
            .min(10 * MAX_NEW_PARTITIONS);
        if size > 0 && charge == Charge::Refuse && !record(0.0).is_zero() {
            let problem = "The client has exceeded its controller_mutation_rate.";
            *item = Err(Refusal::new(ErrorCode::ThrottlingQuotaExceeded, problem));
            return 0.0;
        }
        record(size as f64);
        size as f64
    }));
    let results = submit_topics(cx, items, command).await;
    let failed = (charged.into_iter().zip(&results)).filter(|(_, result)| result.is_err());
    let wait = record(-failed.map(|(size, _)| size).sum::<f64>());
    let is_refusal = |it: &Refusal| it.code == ErrorCode::ThrottlingQuotaExceeded;
    if charge == Charge::Throttle || results.iter().any(|it| it.as_ref().is_err_and(is_refusal)) {
        cx.throttle.set(wait);
    }
    results
}
