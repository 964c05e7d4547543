//! The entry points for share groups' requests to one manager.

use std::rc::Rc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::append;
use super::env::{Environment, FileOf};
use super::leader_call::{LeaderCall, LeaderReply};
use super::manager::ReplicaManager;
use super::open_log::AppendOptions;
use super::shares::{ShareFetch, ShareRead};
use crate::coordinator::share::{AckError, Acknowledgement, Holder, ShareCoordinator, ShareKey};
use crate::protocol::batch::{BatchRules, validate};
use crate::protocol::{ErrorCode, PartitionId};
use crate::replication::Acks;

/// For each partition: its records, or nothing if it has none and will wake the fetch.
pub type ShareReads<E> = Vec<Result<Option<ShareRead<FileOf<E>>>, ErrorCode>>;

/// Counts `holder` among the users of these share partitions now. The future acquires from them in
/// order, and stops when `left` is spent.
pub fn acquire<E: Environment>(
    manager: &ReplicaManager<E>,
    asked: Vec<(ShareKey, E::FetchWaker)>,
    holder: Holder,
    mut left: ShareFetch,
) -> impl Future<Output = ShareReads<E>> + use<E> {
    let hosts = asked.into_iter().map(|(key, waker)| {
        let partition = manager
            .partition(key.partition)
            .ok_or(ErrorCode::NotLeaderOrFollower)?;
        let host = manager.shares.get_or_load(&key, partition)?;
        host.admit(&holder);
        Ok((host, waker))
    });
    let hosts: Vec<Result<_, ErrorCode>> = hosts.collect();
    async move {
        let mut reads = Vec::with_capacity(hosts.len());
        for host in hosts {
            let read = match host {
                Ok(_) if left.is_spent() => break,
                Ok((host, waker)) => host.acquire(&holder, left, waker).await,
                Err(code) => Err(code),
            };
            read.iter().flatten().for_each(|read| left.deduct(read));
            reads.push(read);
        }
        reads
    }
}

/// Applies all of them or none, now. The future waits until that is stored.
pub fn acknowledge<E: Environment>(
    manager: &ReplicaManager<E>,
    key: &ShareKey,
    member: &str,
    all: &[Acknowledgement],
) -> impl Future<Output = Result<(), AckError>> + use<E> {
    let missing = || match manager
        .partition(key.partition)
        .is_some_and(|it| it.is_leader())
    {
        true => AckError(
            ErrorCode::InvalidRecordState,
            Some("No record is acquired."),
        ),
        false => ErrorCode::NotLeaderOrFollower.into(),
    };
    let stored = (manager
        .shares
        .get(key)
        .map(|host| host.acknowledge(member, all)))
    .ok_or_else(missing);
    async move { stored?.await }
}

/// Serves another share partition's call, if this broker leads `id`.
pub async fn serve_call<E: Environment>(
    manager: Rc<ReplicaManager<E>>,
    id: PartitionId,
    call: LeaderCall,
) -> LeaderReply {
    let text = match call {
        LeaderCall::State(key, call) => {
            let host = manager.coordinator::<ShareCoordinator>(id)?;
            return host
                .ask(|it, reply, now| it.handle(key, call, reply, now))
                .await;
        }
        LeaderCall::DeadLetters(text) => text,
    };
    let partition = manager
        .partition(id)
        .ok_or(ErrorCode::NotLeaderOrFollower)?;
    let (config, now_ms) = (partition.config(), manager.context.timestamp_ms());
    if !config.takes_dead_letters {
        return Err(ErrorCode::PolicyViolation);
    }
    let rules = BatchRules {
        max_bytes: config.max_message_bytes as usize,
        require_keys: config.cleanup_policy.compact,
        timestamp_type: config.message_timestamp_type,
        timestamp_after_max_ms: i64::MAX,
        ..BatchRules::default()
    };
    let bytes = STANDARD
        .decode(text)
        .map_err(|_| ErrorCode::InvalidRequest)?;
    // CORRUPT_MESSAGE would be tried again for ever.
    let batch = validate(bytes.into(), &rules, now_ms).map_err(|_| ErrorCode::InvalidRecord)?;
    let options = AppendOptions::new(Acks::All, manager.broker_config().share_write_timeout_ms);
    append::enqueue_one(&partition, batch, options)
        .await
        .map(|_| None)
}
