//! Writes a dead letter for each record that a share group rejects or gives up (KIP-1191), and then
//! archives the record. After a crash in between, the letter is written again.
//!
//! As in Kafka, a record is archived without a letter if the topic will not take one. Unlike there, a
//! topic that is only unavailable is waited for.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::host::ShareHost;
use crate::config::ShareConfig;
use crate::coordinator::share::{DeadLetter, SharePartition};
use crate::log_text::shortened;
use crate::log_throttle::warn_throttled;
use crate::metadata::{Command, NewTopic, Outcome, is_internal};
use crate::partition::env::{Environment, ReplicaEvent};
use crate::partition::leader_call::{LeaderCall, is_transient};
use crate::partition::tiering;
use crate::protocol::batch::{Batch, BatchBuilder, Compression, Header};
use crate::protocol::{ErrorCode, Offset, PartitionId};
use crate::runtime::DiskFile;

const BACKOFF: Duration = Duration::from_millis(500);
const MAX_LETTERS: i64 = 500;
const MAX_BYTES: usize = 512 << 10;

enum Failure {
    Transient,
    Permanent(String),
}

pub(super) async fn run<E: Environment>(host: &ShareHost<E>) -> ErrorCode {
    let (context, env) = (&host.partition.context, host.partition.env());
    loop {
        let next = host
            .machine
            .borrow_mut()
            .as_mut()
            .and_then(SharePartition::next_dead_letter);
        let Some(mut letter) = next else {
            host.changed.notified().await;
            continue;
        };
        let config = context.image().share_config(&host.key.group);
        match Box::pin(write(host, &config, &mut letter)).await {
            Ok(()) => {
                let records = (letter.offsets.end - letter.offsets.start) as u64;
                env.record(ReplicaEvent::DeadLettered { records });
            }
            Err(Failure::Permanent(cause)) => {
                let (group, partition) = (&host.key.group, &host.partition);
                warn_throttled!(
                    group = &*shortened(group),
                    "records of {partition} are archived with no dead letter: {cause}"
                );
            }
            Err(Failure::Transient) => {
                env.sleep(BACKOFF).await;
                continue;
            }
        }
        host.step(|it| it.archive(letter.offsets));
    }
}

/// Shortens `letter` to the offsets that it has dealt with.
async fn write<E: Environment>(
    host: &ShareHost<E>,
    config: &ShareConfig,
    letter: &mut DeadLetter,
) -> Result<(), Failure> {
    // A deposed leader would report records that its successor has delivered.
    if !host.store().await {
        return Err(Failure::Transient);
    }
    let (target, max_bytes) = find_target(host, config).await?;
    let batch = build(host, config, letter, max_bytes.min(MAX_BYTES)).await?;
    let call = LeaderCall::DeadLetters(STANDARD.encode(batch.finish()));
    match host.partition.env().call_leader(target, call).await {
        Ok(_) => Ok(()),
        Err(code) if is_transient(code) => Err(Failure::Transient),
        Err(code) => Err(Failure::Permanent(code.to_string())),
    }
}

/// The partition of the dead-letter topic, and its `max.message.bytes`.
async fn find_target<E: Environment>(
    host: &ShareHost<E>,
    config: &ShareConfig,
) -> Result<(PartitionId, usize), Failure> {
    let (image, refuse) = (host.partition.context.image(), |cause: &str| {
        Err(Failure::Permanent(cause.into()))
    });
    let Some(name) = &config.dead_letter_topic else {
        return refuse("the group no longer names a topic");
    };
    if !name.starts_with(
        image
            .local()
            .dead_letter_topic_prefix
            .as_deref()
            .unwrap_or(""),
    ) || is_internal(name)
    {
        return refuse(
            "the topic's name does not start with errors.deadletterqueue.topic.name.prefix",
        );
    }
    match image.topic(name) {
        Some(topic) if topic.config.takes_dead_letters => {
            let index = host.key.partition.index % topic.partitions.len() as i32;
            Ok((
                PartitionId {
                    topic: topic.id,
                    index,
                },
                topic.config.max_message_bytes as usize,
            ))
        }
        Some(_) => refuse("the topic does not have errors.deadletterqueue.group.enable=true"),
        None if image.local().dead_letter_auto_create => {
            let mut topic = NewTopic::with_defaults(name, image.local());
            (topic.configs).push((
                "errors.deadletterqueue.group.enable".into(),
                Some("true".into()),
            ));
            let (topics, validate_only) = (vec![topic], false);
            let command = Command::CreateTopics {
                topics,
                validate_only,
            };
            let Ok((Outcome::Topics(results), _)) = host.partition.env().submit(command).await
            else {
                return Err(Failure::Transient);
            };
            match results.into_iter().find_map(Result::err) {
                Some(it) if it.code != ErrorCode::TopicAlreadyExists && !it.code.is_retriable() => {
                    refuse(&it.message)
                }
                _ => Err(Failure::Transient),
            }
        }
        None => refuse("the topic does not exist"),
    }
}

async fn build<E: Environment>(
    host: &ShareHost<E>,
    config: &ShareConfig,
    letter: &mut DeadLetter,
    max_bytes: usize,
) -> Result<BatchBuilder, Failure> {
    let first = letter.offsets.start;
    letter.offsets.end = letter.offsets.end.min(first + MAX_LETTERS);
    let mut source = bytes::Bytes::new();
    if config.copies_dead_records {
        let end = host.partition.high_watermark();
        let log = tiering::log_at(&host.partition, &host.log, first).await;
        let log = log.map_err(|_| Failure::Transient)?;
        // One that cannot be read still gets its letter.
        if let Ok(Some(range)) = log.read(first, end, 1, true).await {
            let read = range.file.read_at(range.position, range.length).await;
            source = read.map_err(|_| Failure::Transient)?;
        }
    }
    let (batch, mut scratch) = (Batch::parse(&source).ok(), Vec::new());
    if let Some(batch) = &batch {
        letter.offsets.end = letter.offsets.end.min(batch.header.last_offset() + 1);
    }
    let records = batch.as_ref().and_then(|it| it.records(&mut scratch).ok());
    let mut records = records
        .into_iter()
        .flatten()
        .flatten()
        .filter(|it| it.offset >= first)
        .peekable();
    let (mut out, now_ms) = (
        BatchBuilder::new(Compression::None),
        host.partition.context.timestamp_ms(),
    );
    let (index, deliveries) = (
        host.key.partition.index.to_string(),
        letter.deliveries.to_string(),
    );
    let message = match letter.was_rejected {
        true => "Offset rejected by client.",
        false => "Offset delivery count exceeded the threshold.",
    };
    for offset in (first.0..letter.offsets.end.0).map(Offset) {
        let (record, number) = (
            records.next_if(|it| it.offset == offset),
            offset.to_string(),
        );
        let headers = [
            ("__dlq.errors.topic", &*host.partition.topic),
            ("__dlq.errors.partition", &index),
            ("__dlq.errors.offset", &number),
            ("__dlq.errors.group", &host.key.group),
            ("__dlq.errors.delivery.count", &deliveries),
            ("__dlq.errors.message", message),
        ]
        .map(|(key, value)| Header {
            key: key.as_bytes(),
            value: Some(value.as_bytes()),
        });
        let (key, value) = record.map_or((None, None), |it| (it.key, it.value));
        let bound_bytes = BatchBuilder::record_bound_bytes(key, value, &headers);
        if offset > first && out.size_bytes() + bound_bytes > max_bytes {
            letter.offsets.end = offset;
            break;
        }
        out.push(now_ms, key, value, &headers);
    }
    Ok(out)
}
