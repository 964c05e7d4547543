//! The request handlers, one file for each API. A handler authorizes and validates the request, routes
//! it to partitions, a coordinator or the controller, and builds the response. It runs on the
//! connection's shard.
//!
//! To add a request:
//! 1. Write `pub(super) async fn handle(cx: &RequestContext, request) -> response` in a new file.
//! 2. Add its line to `dispatch!` below. Mark it `[audited]` if it is an admin change but no `Command`.
//! 3. Add its row to `protocol::versions`, and its schemas and a sample to `protocol::guard`.
//! 4. If a small request can have a large response, list it in `LARGE_RESPONSE_APIS`.
//! 5. Add its rows to `docs/compatibility.md` and `docs/access.md`.

mod acls;
mod add_offsets_to_txn;
mod add_partitions_to_txn;
mod admin;
mod alter_client_quotas;
mod alter_configs;
mod alter_partition_reassignments;
mod alter_replica_log_dirs;
mod alter_share_group_offsets;
mod alter_user_scram_credentials;
mod api_versions;
mod audit;
mod authorize;
mod consumer_group_describe;
mod consumer_group_heartbeat;
mod create_acls;
mod create_partitions;
mod create_topics;
mod delete_acls;
mod delete_groups;
mod delete_records;
mod delete_share_group_offsets;
mod delete_topics;
mod describe_acls;
mod describe_client_quotas;
mod describe_cluster;
mod describe_configs;
mod describe_groups;
mod describe_log_dirs;
mod describe_producers;
mod describe_quorum;
mod describe_share_group_offsets;
mod describe_topic_partitions;
mod describe_transactions;
mod describe_user_scram_credentials;
mod elect_leaders;
mod end_txn;
mod envelope;
mod fetch;
mod find_coordinator;
mod heartbeat;
mod incremental_alter_configs;
mod init_producer_id;
mod join_group;
mod leave_group;
mod list_config_resources;
mod list_groups;
mod list_offsets;
mod list_partition_reassignments;
mod list_transactions;
mod metadata;
mod offset_commit;
mod offset_delete;
mod offset_fetch;
mod offset_for_leader_epoch;
mod peer_read;
mod produce;
mod raft_voters;
mod reachable;
mod redirect;
mod sasl_authenticate;
mod sasl_handshake;
mod share_fetch;
mod share_group_describe;
mod share_group_heartbeat;
mod share_groups;
mod sync_group;
mod txn_offset_commit;
mod unregister_broker;
mod update_features;
mod write_txn_markers;

use std::cell::Cell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::{Encodable, HeaderVersion, StrBytes};

pub use self::api_versions::respond as api_versions;
pub use self::produce::{PendingProduce, begin as begin_produce};
use super::connection::ClientConnection;
use super::fetch::FetchSessions;
use super::shard::Shard;
use super::share_session::ShareSessions;
use crate::coordinator::ProducerIdAndEpoch;
use crate::protocol::frame::{self, FrameError, RawRequest};
use crate::protocol::{ErrorCode, Guarded, ProducerId};
use crate::security::Principal;

/// A request's client, listener and API version, and the shard that handles it.
#[derive(Clone)]
pub struct RequestContext {
    pub shard: Rc<Shard>,
    pub version: i16,
    pub client_id: StrBytes,
    pub peer: SocketAddr,
    /// The name of the listener that accepted the connection.
    pub listener: Arc<str>,
    /// Higher for a connection that was opened later.
    pub connection: u64,
    pub principal: Principal,
    /// Whether the peer may act as another node of the cluster.
    pub is_node: bool,
    /// Whether the listener is the controller's.
    pub is_on_controller: bool,
    /// Set by a handler whose client has exceeded a quota.
    pub throttle: Cell<Duration>,
}

impl RequestContext {
    /// Kafka's tools show a member's address as Java prints it.
    fn client_host(&self) -> StrBytes {
        format!("/{}", self.peer.ip().to_canonical()).into()
    }
}

/// What one connection keeps from one request to the next.
#[derive(Default)]
pub struct Sessions {
    pub fetch: FetchSessions,
    pub share: ShareSessions,
}

/// Handles any request but Produce, and puts the response in the connection's output.
pub async fn answer(
    cx: &RequestContext,
    request: RawRequest,
    connection: &ClientConnection,
    sessions: &mut Sessions,
) -> Result<(), FrameError> {
    let throttle_ms = || {
        let for_time = connection.charge_time(&cx.client_id);
        for_time.max(connection.quota.mute(cx.throttle.get()))
    };
    // Each handler is boxed, so that an idle connection's future is not as large as the largest handler's.
    macro_rules! dispatch {
        ($($api:ident $([$audited:ident])? => $($module:ident)::+ $(without $throttle:ident)?,)*) => {
            match request.api {
                ApiKey::Fetch => Box::pin(fetch::answer(cx, request, connection, &mut sessions.fetch)).await,
                ApiKey::ShareFetch => {
                    Box::pin(share_fetch::answer_fetch(cx, request, connection, &mut sessions.share)).await
                }
                ApiKey::ShareAcknowledge => {
                    let began = Instant::now();
                    let (body, _charge) = connection.decode(&request)?;
                    let answered = share_fetch::answer_acknowledge(cx, body, connection, &mut sessions.share);
                    let response = Box::pin(answered).await.with_throttle_time_ms(throttle_ms());
                    respond(connection, &request, began, &response)
                }
                $(ApiKey::$api => {
                    let began = Instant::now();
                    let (body, _charge) = connection.decode(&request)?;
                    let response = Box::pin(dispatch!(@call $($module)::+::handle, body $($audited)?)).await;
                    let response = dispatch!(@throttled response $($throttle)?);
                    respond(connection, &request, began, &response)
                })*
                api => Err(FrameError::UnknownApi(api as i16)),
            }
        };
        (@call $handle:path, $body:ident) => { $handle(cx, $body) };
        (@call $handle:path, $body:ident audited) => { audit::handle(cx, $body, $handle) };
        (@throttled $response:ident) => { $response.with_throttle_time_ms(throttle_ms()) };
        (@throttled $response:ident throttle) => { $response };
    }
    dispatch! {
        AddRaftVoter [audited] => raft_voters::add,
        RemoveRaftVoter [audited] => raft_voters::remove,
        ListConfigResources => list_config_resources,
        UpdateFeatures => update_features,
        AddOffsetsToTxn => add_offsets_to_txn,
        AddPartitionsToTxn => add_partitions_to_txn,
        AlterClientQuotas => alter_client_quotas,
        AlterConfigs => alter_configs,
        AlterPartitionReassignments => alter_partition_reassignments,
        AlterShareGroupOffsets [audited] => alter_share_group_offsets,
        AlterUserScramCredentials => alter_user_scram_credentials,
        ApiVersions => api_versions,
        ConsumerGroupDescribe => consumer_group_describe,
        ConsumerGroupHeartbeat => consumer_group_heartbeat,
        CreateAcls => create_acls,
        CreatePartitions => create_partitions,
        CreateTopics => create_topics,
        DeleteAcls => delete_acls,
        DeleteGroups [audited] => delete_groups,
        DeleteShareGroupOffsets [audited] => delete_share_group_offsets,
        DeleteTopics => delete_topics,
        DescribeAcls => describe_acls,
        DescribeClientQuotas => describe_client_quotas,
        DescribeCluster => describe_cluster,
        DescribeConfigs => describe_configs,
        DescribeGroups => describe_groups,
        DescribeProducers => describe_producers,
        DescribeQuorum => describe_quorum without throttle,
        DescribeShareGroupOffsets => describe_share_group_offsets,
        DescribeTopicPartitions => describe_topic_partitions,
        DescribeTransactions => describe_transactions,
        DescribeUserScramCredentials => describe_user_scram_credentials,
        ElectLeaders => elect_leaders,
        EndTxn => end_txn,
        Envelope => envelope without throttle,
        FindCoordinator => find_coordinator,
        Heartbeat => heartbeat,
        IncrementalAlterConfigs => incremental_alter_configs,
        DeleteRecords => delete_records,
        AlterReplicaLogDirs [audited] => alter_replica_log_dirs,
        DescribeLogDirs => describe_log_dirs,
        InitProducerId => init_producer_id,
        JoinGroup => join_group,
        LeaveGroup [audited] => leave_group,
        ListGroups => list_groups,
        ListOffsets => list_offsets,
        ListPartitionReassignments => list_partition_reassignments,
        ListTransactions => list_transactions,
        Metadata => metadata,
        OffsetCommit [audited] => offset_commit,
        OffsetDelete [audited] => offset_delete,
        OffsetFetch => offset_fetch,
        OffsetForLeaderEpoch => offset_for_leader_epoch,
        SaslAuthenticate => sasl_authenticate without throttle,
        SaslHandshake => sasl_handshake without throttle,
        ShareGroupDescribe => share_group_describe,
        ShareGroupHeartbeat => share_group_heartbeat,
        SyncGroup => sync_group,
        TxnOffsetCommit => txn_offset_commit,
        UnregisterBroker => unregister_broker,
        WriteTxnMarkers [audited] => write_txn_markers without throttle,
    }
}

fn respond<R: Encodable + HeaderVersion + Guarded>(
    connection: &ClientConnection,
    request: &RawRequest,
    began: Instant,
    response: &R,
) -> Result<(), FrameError> {
    let output = &mut connection.output.borrow_mut().bytes;
    let start = output.len();
    frame::encode_response(output, request.correlation_id, request.version, response)?;
    let error_code = frame::first_error_code::<R>(&output[start..], request);
    (connection.shard.stats).answered(request.api, began, error_code);
    Ok(())
}

fn error_code_of(outcome: Result<(), ErrorCode>) -> i16 {
    outcome.err().map_or(0, |error| error.code())
}

/// A client that predates KAFKA_STORAGE_ERROR would not retry it, so it gets NOT_LEADER_OR_FOLLOWER.
fn code_for_old_client(code: ErrorCode, is_old: bool) -> i16 {
    match code {
        ErrorCode::KafkaStorageError if is_old => ErrorCode::NotLeaderOrFollower.code(),
        code => code.code(),
    }
}

/// Maps PRODUCER_FENCED to INVALID_PRODUCER_EPOCH below `first_version`, which introduced it to the API.
fn map_producer_fenced(cx: &RequestContext, first_version: i16) -> impl Fn(ErrorCode) -> ErrorCode {
    move |code| match code {
        ErrorCode::ProducerFenced if cx.version < first_version => ErrorCode::InvalidProducerEpoch,
        code => code,
    }
}

fn producer(id: kafka_protocol::messages::ProducerId, epoch: i16) -> ProducerIdAndEpoch {
    let id = ProducerId(id.0);
    ProducerIdAndEpoch { id, epoch }
}
