//! Logs each admin change once, on the broker that got the request, with who asked for it.
//!
//! A change of the metadata is a [`Command`], and passes through [`submit`]. Any other is a request
//! that `dispatch!` marks as `audited`, and passes through [`handle`]. Both work in a task of their own,
//! so that a client cannot avoid the line by disconnecting. Where a response does not show what has
//! changed, as with DeleteRecords and InitProducerId, the handler logs it.

mod commands;
mod commits;
mod requests;

use std::fmt::Display;
use std::future::pending;

use tracing::{Level, enabled, info};

pub(super) use self::requests::by_error_code;
use self::requests::{AdminRequest, Changes};
use super::RequestContext;
use crate::config::Edit;
use crate::log_text::shortened;
use crate::metadata::{Command, Outcome};
use crate::quorum::ControlError;
use crate::runtime;

/// The logger `hayase.audit`.
const TARGET: &str = "hayase::audit";

/// `change` is in the imperative, as in `delete topic "orders"`.
pub(super) fn log(cx: &RequestContext, change: impl Display) {
    log_as(cx, "admin change", change);
}

/// For a change whose outcome this broker has not learned.
pub(super) fn log_in_doubt(cx: &RequestContext, change: impl Display) {
    log_as(
        cx,
        "admin change that may or may not have been made",
        change,
    );
}

fn log_as(cx: &RequestContext, kind: &str, change: impl Display) {
    let (ip, port) = (cx.peer.ip().to_canonical(), cx.peer.port());
    info!(
        target: TARGET,
        principal = &*shortened(&cx.principal.to_string()),
        address = %std::net::SocketAddr::new(ip, port),
        client_id = &*shortened(&cx.client_id),
        "{kind}: {change}"
    );
}

/// Submits `command` to the controller, and waits until every local shard has applied the result.
pub(super) async fn submit(cx: &RequestContext, command: Command) -> Result<Outcome, ControlError> {
    let (outcome, version) = detached(cx, async move |cx| {
        // Taken first, for the names of topics that the command deletes.
        let image = cx.shard.image();
        let answer = runtime::bridge(cx.shard.node.control.submit(command.clone())).await;
        let outcome = match &answer {
            _ if command.is_validate_only() => return answer,
            Err(error) if error.was_not_attempted() => return answer,
            answer => answer.as_ref().ok().map(|(outcome, _)| outcome),
        };
        for change in commands::describe(&command, outcome, &image) {
            match outcome {
                Some(_) => log(cx, change),
                None => log_in_doubt(cx, change),
            }
            runtime::yield_if_needed().await;
        }
        answer
    })
    .await?;
    cx.shard.wait_until_applied(version).await;
    Ok(outcome)
}

/// Calls `handler`, and logs what its response shows to have changed.
pub(super) async fn handle<R: AdminRequest>(
    cx: &RequestContext,
    request: R,
    handler: impl AsyncFnOnce(&RequestContext, R) -> R::Response + 'static,
) -> R::Response {
    if !request.is_from_admin(cx) {
        return handler(cx, request).await;
    }
    let work = async move |cx: &RequestContext| {
        let response = handler(cx, request.clone()).await;
        log_outcomes(cx, request.changes(&response, cx)).await;
        response
    };
    detached(cx, work).await
}

/// Logs the changes that have taken effect, or may have.
pub(super) async fn log_outcomes(cx: &RequestContext, changes: Changes) {
    for (change, error_code) in changes {
        match error_code {
            0 => log(cx, change),
            code if requests::is_in_doubt(code) => log_in_doubt(cx, change),
            _ => {}
        }
        runtime::yield_if_needed().await;
    }
}

/// Calls `apply`, which changes the log's levels. That may turn this log off or on, so the line goes
/// before or after it.
pub(super) fn change_log_levels(
    cx: &RequestContext,
    edits: &[(String, Edit)],
    apply: impl FnOnce(),
) {
    let edits = commands::edits(edits, |_| false);
    let change = format!("alter the log levels of this broker: {edits}");
    let was_enabled = enabled!(target: TARGET, Level::INFO);
    log(cx, &change);
    apply();
    if !was_enabled {
        log(cx, &change);
    }
}

/// Runs `work` to its end, even if the caller stops waiting.
pub(super) async fn detached<T: 'static>(
    cx: &RequestContext,
    work: impl AsyncFnOnce(&RequestContext) -> T + 'static,
) -> T {
    let (cx, (reply, result)) = (cx.clone(), runtime::oneshot());
    runtime::spawn(async move { reply.send(work(&cx).await) });
    match result.await {
        Some(result) => result,
        // The shard is stopping.
        None => pending().await,
    }
}
