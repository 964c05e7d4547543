//! The transaction coordinator in its host, and the ways for requests to reach it.

mod markers;
mod peers;
mod verification;

use std::error::Error;
use std::rc::Rc;

use kafka_protocol::protocol::StrBytes;

use self::peers::Lanes;
use self::verification::Check;
pub use self::verification::{check_here, verify};
use super::coordinator::{self, Caller, Hosts, Machine};
use super::partition::Partition;
use super::shard::Shard;
use crate::config::BrokerConfig;
use crate::group::Now;
use crate::metadata::TRANSACTIONS_TOPIC;
use crate::protocol::batch::{Batch, Marker};
use crate::protocol::fields::Encoded;
use crate::protocol::{ErrorCode, LeaderEpoch};
use crate::replication::Acks;
use crate::transaction::{Coordinator, Producer, Request, Settings};

/// How long a write to `__transaction_state` waits for the in-sync replicas.
const WRITE_TIMEOUT_MS: i32 = 5000;

/// One shard's connections to other brokers. Checks and markers do not share them, since a check
/// may be waiting for a marker.
#[derive(Default)]
pub struct Peers {
    checks: Lanes<Check>,
    markers: Lanes<Marker>,
}

impl Machine for Coordinator {
    type Batch = Vec<Encoded>;
    const TOPIC: &str = TRANSACTIONS_TOPIC;

    fn hosts(shard: &Shard) -> &Hosts<Self> {
        &shard.coordinators.transactions
    }

    fn new(config: &BrokerConfig, epoch: LeaderEpoch) -> Self {
        let settings = Settings {
            max_timeout_ms: config.transaction_max_timeout_ms,
            timeout_check_interval_ms: config.transaction_timeout_check_interval_ms,
            id_expiration_ms: config.transactional_id_expiration_ms,
            expiration_check_interval_ms: config.transaction_expiration_check_interval_ms,
        };
        Self::new(settings, epoch)
    }

    fn replay(&mut self, batch: &Batch<'_>, scratch: &mut Vec<u8>) -> Result<(), Box<dyn Error>> {
        // An operator's tool can write a marker to any partition.
        if batch.header.is_control() {
            return Ok(());
        }
        for record in batch.records(scratch)? {
            let record = record?;
            self.replay(record.key.unwrap_or_default(), record.value)?;
        }
        Ok(())
    }

    async fn append(
        partition: &Partition,
        batch: Self::Batch,
        _: &BrokerConfig,
    ) -> Result<(), ErrorCode> {
        let batch = coordinator::to_batch(batch.iter().map(|it| (&it.key, &it.value)));
        let appended = partition.append(batch.finish_valid(), Acks::All, WRITE_TIMEOUT_MS);
        appended.await.map(drop)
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
