//! Requests to transaction coordinators, and between brokers about transactions.

mod markers;
mod peers;
mod verification;

use std::rc::Rc;

use kafka_protocol::protocol::StrBytes;

pub(super) use self::markers::write as write_marker;
use self::peers::Lanes;
use self::verification::Check;
pub use self::verification::{check_here, verify};
use super::coordinator;
use super::shard::Shard;
use crate::coordinator::ProducerIdAndEpoch;
use crate::coordinator::transaction::{TransactionCoordinator, TransactionRequest};
use crate::protocol::ErrorCode;
use crate::protocol::batch::Marker;

/// One shard's connections to other brokers. Checks and markers do not share them, since a check
/// may be waiting for a marker.
#[derive(Default)]
pub struct Peers {
    checks: Lanes<Check>,
    markers: Lanes<Marker>,
}

/// Hands a request to the id's coordinator on this broker, and waits for the answer.
pub async fn ask(
    shard: &Rc<Shard>,
    id: &StrBytes,
    request: TransactionRequest,
) -> Result<ProducerIdAndEpoch, ErrorCode> {
    let key = id.clone();
    coordinator::ask_for(
        shard,
        id,
        move |it: &mut TransactionCoordinator, reply, now| {
            it.handle(&key, request, reply, now);
        },
    )
    .await
}
