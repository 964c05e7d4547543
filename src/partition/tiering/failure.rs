//! Logs and counts failed requests to the remote store.

use std::fmt::Display;

use crate::log_throttle::{LogThrottle, log_if_admitted};
use crate::partition::env::{Environment, ReplicaEvent};
use crate::remote::RemoteError;

#[derive(Clone, Copy, Debug)]
pub(in crate::partition) enum RemoteOperation {
    Upload,
    Download,
    List,
    Copy,
    Remove,
}

/// Each kind of operation has its own log throttle, so that failing uploads cannot hide a damaged object.
pub(in crate::partition) fn report_failure(
    env: &impl Environment,
    operation: RemoteOperation,
    subject: impl Display,
    error: &RemoteError,
) {
    static THROTTLES: [LogThrottle; 5] = [const { LogThrottle::new() }; _];
    let verb = match operation {
        RemoteOperation::Upload => "upload",
        RemoteOperation::Download => "download from",
        RemoteOperation::List => "list the segments of",
        RemoteOperation::Copy => "copy the restored segments of",
        RemoteOperation::Remove => "remove the objects of",
    };
    let admitted = THROTTLES[operation as usize].admit();
    log_if_admitted!(admitted, warn, "cannot {verb} {subject}: {error}");
    env.record(ReplicaEvent::RemoteFailed);
}
