//! The requests that the client makes, and the versions of each that it speaks.

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Request, StrBytes};

use crate::client::Error;
use crate::protocol::{Guarded, frame};

/// The timestamps in ListOffsets that mean the end and the start of a log.
pub(in crate::client) const LATEST: i64 = -1;
pub(in crate::client) const EARLIEST: i64 = -2;

/// A request that the client makes.
pub(in crate::client) trait ClientRequest: Request<Response: Guarded> {
    /// The oldest and the newest version that the client fills in correctly.
    const CLIENT_VERSIONS: (i16, i16);

    /// The versions that can carry this very request.
    fn versions(&self) -> (i16, i16) {
        Self::CLIENT_VERSIONS
    }
}

impl ClientRequest for OffsetFetchRequest {
    const CLIENT_VERSIONS: (i16, i16) = (2, 7);

    /// From version 8 on, a request has a list of groups in place of one.
    fn versions(&self) -> (i16, i16) {
        match self.groups.is_empty() {
            true => Self::CLIENT_VERSIONS,
            false => (8, 8),
        }
    }
}

impl ClientRequest for MetadataRequest {
    const CLIENT_VERSIONS: (i16, i16) = (4, 12);

    fn versions(&self) -> (i16, i16) {
        match self.include_topic_authorized_operations {
            true => (8, 12),
            false => Self::CLIENT_VERSIONS,
        }
    }
}

macro_rules! client_versions {
    ($($request:ident: $oldest:literal to $newest:literal,)+) => {
        $(impl ClientRequest for $request {
            const CLIENT_VERSIONS: (i16, i16) = ($oldest, $newest);
        })+
    };
}

// Each range ends before the version that names topics by id or batches its keys, if there is an
// earlier one.
client_versions! {
    ApiVersionsRequest: 0 to 0,
    SaslHandshakeRequest: 1 to 1,
    DescribeLogDirsRequest: 1 to 4,
    SaslAuthenticateRequest: 0 to 2,
    ProduceRequest: 3 to 8,
    InitProducerIdRequest: 0 to 4,
    AddPartitionsToTxnRequest: 0 to 3,
    AddOffsetsToTxnRequest: 0 to 3,
    TxnOffsetCommitRequest: 3 to 3,
    EndTxnRequest: 0 to 3,
    FetchRequest: 4 to 12,
    ListOffsetsRequest: 1 to 7,
    FindCoordinatorRequest: 0 to 3,
    JoinGroupRequest: 1 to 7,
    SyncGroupRequest: 0 to 4,
    HeartbeatRequest: 0 to 4,
    LeaveGroupRequest: 0 to 2,
    ConsumerGroupHeartbeatRequest: 0 to 1,
    ShareGroupHeartbeatRequest: 1 to 1,
    ShareGroupDescribeRequest: 1 to 1,
    ShareFetchRequest: 1 to 2,
    ShareAcknowledgeRequest: 1 to 2,
    DescribeShareGroupOffsetsRequest: 0 to 1,
    AlterShareGroupOffsetsRequest: 0 to 0,
    DeleteShareGroupOffsetsRequest: 0 to 0,
    OffsetCommitRequest: 2 to 9,
    DescribeGroupsRequest: 0 to 5,
    ConsumerGroupDescribeRequest: 0 to 1,
    ListGroupsRequest: 0 to 5,
    DeleteGroupsRequest: 0 to 2,
    CreateTopicsRequest: 2 to 7,
    DeleteTopicsRequest: 1 to 5,
    CreatePartitionsRequest: 0 to 3,
    DescribeConfigsRequest: 1 to 4,
    IncrementalAlterConfigsRequest: 0 to 1,
    DescribeClusterRequest: 2 to 2,
    DescribeQuorumRequest: 0 to 2,
    AddRaftVoterRequest: 0 to 0,
    RemoveRaftVoterRequest: 0 to 0,
    DescribeTopicPartitionsRequest: 0 to 0,
    AlterReplicaLogDirsRequest: 1 to 2,
    DeleteRecordsRequest: 0 to 2,
    DescribeClientQuotasRequest: 0 to 1,
    AlterClientQuotasRequest: 0 to 1,
    ListTransactionsRequest: 0 to 0,
    DescribeTransactionsRequest: 0 to 0,
    DescribeProducersRequest: 0 to 0,
    WriteTxnMarkersRequest: 1 to 1,
    ElectLeadersRequest: 1 to 2,
    AlterPartitionReassignmentsRequest: 0 to 0,
    ListPartitionReassignmentsRequest: 0 to 0,
    UnregisterBrokerRequest: 0 to 0,
    DescribeUserScramCredentialsRequest: 0 to 0,
    AlterUserScramCredentialsRequest: 0 to 0,
    DescribeAclsRequest: 1 to 3,
    CreateAclsRequest: 1 to 3,
    DeleteAclsRequest: 1 to 3,
}

/// A reply that has not been decoded: its frame, without the length.
pub(in crate::client) struct ResponseFrame {
    pub version: i16,
    pub bytes: Bytes,
}

impl ResponseFrame {
    pub fn decode<R: ClientRequest>(self) -> Result<R::Response, Error> {
        let decoded = frame::decode_response::<R>(self.bytes, self.version);
        decoded
            .map(|(_, reply)| reply)
            .map_err(|error| Error::protocol(error).about("the broker's reply"))
    }
}

pub(super) fn encode<R: ClientRequest>(request: &R, version: i16) -> Result<Bytes, Error> {
    let mut body = BytesMut::new();
    request
        .encode(&mut body, version)
        .map_err(|error| Error::config(error).about("cannot encode the request"))?;
    Ok(body.freeze())
}

/// A copy of `text` as one of the codec's string types.
pub(in crate::client) fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.to_owned()).into()
}
