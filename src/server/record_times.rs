//! Asks partitions' leaders for the timestamps of the records that groups are to read next. Groups' lag
//! in time is computed from them.
//!
//! Kafka has no request for that. Between brokers it is a JSON object in an Envelope request.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use kafka_protocol::messages::{EnvelopeRequest, EnvelopeResponse};
use serde::{Deserialize, Serialize};

use super::leader_queries::{self, Answers, LeaderQuery};
use super::peers::{PeerConnection, to_json};
use super::shard::{Partition, Shard};
use crate::metadata::ClusterImage;
use crate::protocol::{Offset, PartitionId};
use crate::runtime;

/// Each may read from the disk. Those beyond this number are left to the next scrape.
const MAX_LOOK_UPS: usize = 4096;

pub type Position = (PartitionId, Offset);

#[derive(Serialize, Deserialize)]
struct TimesRequest {
    record_times: Vec<(PartitionId, i64)>,
}

/// [`Partition::timestamp_from`] for each of `positions` that is known from the last call, or whose
/// leader answers in time.
pub async fn ask_leaders(
    shard: &Rc<Shard>,
    positions: impl Iterator<Item = Position>,
) -> HashMap<Position, i64> {
    let (earlier, mut times, mut missing) =
        (shard.record_times.take(), HashMap::default(), Vec::new());
    for position in positions {
        match earlier.get(&position) {
            // After markers alone, data may have arrived since.
            Some(&time_ms) if time_ms != i64::MAX => _ = times.insert(position, time_ms),
            _ => missing.push(position),
        }
        runtime::yield_if_needed().await;
    }
    if missing.len() > MAX_LOOK_UPS {
        // So that the same ones are not left out every time.
        fastrand::shuffle(&mut missing);
    }
    times.extend(leader_queries::ask(shard, missing.into_iter().take(MAX_LOOK_UPS)).await);
    shard.record_times.replace(times.clone());
    times
}

/// `None` if the request is another kind of Envelope.
pub(super) async fn answer_peer(
    shard: &Rc<Shard>,
    request: &EnvelopeRequest,
) -> Option<EnvelopeResponse> {
    let object = Some(&request.request_data).filter(|data| data.starts_with(b"{"))?;
    let TimesRequest { record_times } = serde_json::from_slice(object).ok()?;
    let positions = record_times
        .into_iter()
        .take(MAX_LOOK_UPS)
        .map(|(id, offset)| (id, Offset(offset)));
    let answers =
        leader_queries::ask_shards(shard, positions.collect(), Position::TIMEOUT * 3 / 4).await;
    let answers = Vec::from_iter(
        answers
            .into_iter()
            .map(|((id, offset), ms)| (id, offset.0, ms)),
    );
    Some(EnvelopeResponse::default().with_response_data(Some(to_json(&answers))))
}

impl LeaderQuery for Position {
    type Answer = i64;
    const TIMEOUT: Duration = Duration::from_millis(1500);

    fn partition(self) -> PartitionId {
        self.0
    }

    async fn answer(self, partition: &Partition) -> Option<i64> {
        partition.timestamp_from(self.1).await
    }

    async fn exchange(
        positions: &[Self],
        image: &ClusterImage,
        connection: &mut PeerConnection,
    ) -> io::Result<Answers<Self>> {
        // A node of an earlier release would close the connection.
        if !image.has_format_2() {
            return Ok(Vec::new());
        }
        let record_times = positions
            .iter()
            .map(|(id, offset)| (*id, offset.0))
            .collect();
        let request =
            EnvelopeRequest::default().with_request_data(to_json(&TimesRequest { record_times }));
        let data = connection.call(&request, 0).await?.response_data;
        let answers: Vec<(PartitionId, i64, i64)> =
            serde_json::from_slice(&data.unwrap_or_default())?;
        Ok(answers
            .into_iter()
            .map(|(id, offset, ms)| ((id, Offset(offset)), ms))
            .collect())
    }
}
