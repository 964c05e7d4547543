//! The transaction coordinator in its host, and the ways for requests to reach it.

mod markers;
mod peers;
mod verification;

use std::rc::Rc;

use kafka_protocol::protocol::StrBytes;

pub(super) use self::markers::write as write_marker;
use self::peers::Lanes;
use self::verification::Check;
pub use self::verification::{check_here, verify};
use super::coordinator::{self, Caller, Hosts, Machine};
use super::shard::Shard;
use crate::config::BrokerConfig;
use crate::group::Now;
use crate::metadata::TRANSACTIONS_TOPIC;
use crate::protocol::batch::Marker;
use crate::protocol::{ErrorCode, LeaderEpoch};
use crate::transaction::{Coordinator, Producer, Request, Settings};

/// One shard's connections to other brokers. Checks and markers do not share them, since a check
/// may be waiting for a marker.
#[derive(Default)]
pub struct Peers {
    checks: Lanes<Check>,
    markers: Lanes<Marker>,
}

impl Machine for Coordinator {
    const TOPIC: &str = TRANSACTIONS_TOPIC;

    fn hosts(shard: &Shard) -> &Hosts<Self> {
        &shard.coordinators.transactions
    }

    fn new(config: &BrokerConfig, epoch: LeaderEpoch) -> Self {
        let settings = Settings {
            max_ids: config.max_transactional_ids_per_partition,
            max_timeout_ms: config.transaction_max_timeout_ms,
            timeout_check_interval_ms: config.transaction_timeout_check_interval_ms,
            id_expiration_ms: config.transactional_id_expiration_ms,
            expiration_check_interval_ms: config.transaction_expiration_check_interval_ms,
        };
        Self::new(settings, epoch)
    }

    fn write_timeout_ms(_: &BrokerConfig) -> i32 {
        5000
    }

    fn send(&mut self, shard: &Rc<Shard>, caller: &dyn Fn() -> Caller<Self>) {
        for markers in self.take_markers() {
            markers::send(shard, markers, caller);
        }
    }

    coordinator::forward_to_inherent_methods!();
}

/// Hands a request to the id's coordinator on this broker, and waits for the answer.
pub async fn ask(
    shard: &Rc<Shard>,
    id: &StrBytes,
    request: Request,
) -> Result<Producer, ErrorCode> {
    let key = id.clone();
    coordinator::ask_for(shard, id, move |it: &mut Coordinator, reply, now| {
        it.handle(&key, request, reply, now);
    })
    .await
}
