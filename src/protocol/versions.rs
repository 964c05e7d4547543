//! The APIs that the broker serves, and their versions. A row is added together with its handler.

use kafka_protocol::messages::ApiKey;
use kafka_protocol::messages::api_versions_response::ApiVersion;

/// The served versions of one API: the same range as in Kafka 4.4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServedApi {
    pub api: ApiKey,
    pub min: i16,
    pub max: i16,
}

const fn row(api: ApiKey, min: i16, max: i16) -> ServedApi {
    ServedApi { api, min, max }
}

/// Sorted by API key.
pub const SERVED: &[ServedApi] = &[
    row(ApiKey::Produce, 3, 13),
    row(ApiKey::Fetch, 4, 18),
    row(ApiKey::ListOffsets, 1, 11),
    row(ApiKey::Metadata, 0, 13),
    row(ApiKey::OffsetCommit, 2, 10),
    row(ApiKey::OffsetFetch, 1, 10),
    row(ApiKey::FindCoordinator, 0, 6),
    row(ApiKey::JoinGroup, 0, 9),
    row(ApiKey::Heartbeat, 0, 4),
    row(ApiKey::LeaveGroup, 0, 5),
    row(ApiKey::SyncGroup, 0, 5),
    row(ApiKey::DescribeGroups, 0, 6),
    row(ApiKey::ListGroups, 0, 5),
    row(ApiKey::SaslHandshake, 0, 1),
    row(ApiKey::ApiVersions, 0, 5),
    row(ApiKey::CreateTopics, 2, 7),
    row(ApiKey::DeleteTopics, 1, 6),
    row(ApiKey::DeleteRecords, 0, 2),
    row(ApiKey::InitProducerId, 0, 5),
    row(ApiKey::OffsetForLeaderEpoch, 2, 4),
    row(ApiKey::AddPartitionsToTxn, 0, 5),
    row(ApiKey::AddOffsetsToTxn, 0, 4),
    row(ApiKey::EndTxn, 0, 5),
    row(ApiKey::WriteTxnMarkers, 1, 2),
    row(ApiKey::TxnOffsetCommit, 0, 6),
    row(ApiKey::DescribeAcls, 1, 3),
    row(ApiKey::CreateAcls, 1, 3),
    row(ApiKey::DeleteAcls, 1, 3),
    row(ApiKey::DescribeConfigs, 1, 4),
    row(ApiKey::AlterConfigs, 0, 2),
    row(ApiKey::AlterReplicaLogDirs, 1, 2),
    row(ApiKey::DescribeLogDirs, 1, 5),
    row(ApiKey::SaslAuthenticate, 0, 2),
    row(ApiKey::CreatePartitions, 0, 3),
    row(ApiKey::DeleteGroups, 0, 3),
    row(ApiKey::ElectLeaders, 0, 2),
    row(ApiKey::IncrementalAlterConfigs, 0, 1),
    row(ApiKey::AlterPartitionReassignments, 0, 1),
    row(ApiKey::ListPartitionReassignments, 0, 0),
    row(ApiKey::OffsetDelete, 0, 0),
    row(ApiKey::DescribeClientQuotas, 0, 1),
    row(ApiKey::AlterClientQuotas, 0, 1),
    row(ApiKey::DescribeUserScramCredentials, 0, 0),
    row(ApiKey::AlterUserScramCredentials, 0, 0),
    row(ApiKey::DescribeQuorum, 0, 2),
    row(ApiKey::UpdateFeatures, 0, 2),
    row(ApiKey::DescribeCluster, 0, 2),
    row(ApiKey::DescribeProducers, 0, 0),
    row(ApiKey::UnregisterBroker, 0, 0),
    row(ApiKey::DescribeTransactions, 0, 0),
    row(ApiKey::ListTransactions, 0, 2),
    row(ApiKey::ConsumerGroupHeartbeat, 0, 1),
    row(ApiKey::ConsumerGroupDescribe, 0, 1),
    row(ApiKey::ListConfigResources, 0, 1),
    row(ApiKey::DescribeTopicPartitions, 0, 0),
    row(ApiKey::ShareGroupHeartbeat, 1, 1),
    row(ApiKey::ShareGroupDescribe, 1, 1),
    row(ApiKey::ShareFetch, 1, 2),
    row(ApiKey::ShareAcknowledge, 1, 2),
    row(ApiKey::AddRaftVoter, 0, 1),
    row(ApiKey::RemoveRaftVoter, 0, 0),
    row(ApiKey::DescribeShareGroupOffsets, 0, 1),
    row(ApiKey::AlterShareGroupOffsets, 0, 0),
    row(ApiKey::DeleteShareGroupOffsets, 0, 0),
];

/// Served to other brokers, and not advertised.
const BETWEEN_BROKERS: ServedApi = row(ApiKey::Envelope, 0, 0);

/// Those that a controller listener serves.
pub const ON_CONTROLLER: &[ApiKey] = {
    use ApiKey::*;
    &[
        SaslHandshake,
        ApiVersions,
        CreateTopics,
        DeleteTopics,
        DescribeAcls,
        CreateAcls,
        DeleteAcls,
        DescribeConfigs,
        AlterConfigs,
        SaslAuthenticate,
        CreatePartitions,
        ElectLeaders,
        IncrementalAlterConfigs,
        AlterPartitionReassignments,
        ListPartitionReassignments,
        DescribeClientQuotas,
        AlterClientQuotas,
        DescribeUserScramCredentials,
        AlterUserScramCredentials,
        DescribeQuorum,
        UpdateFeatures,
        DescribeCluster,
        UnregisterBroker,
        AddRaftVoter,
        RemoveRaftVoter,
    ]
};

/// The row for an API key, if that API is served.
pub fn served(key: i16) -> Option<ServedApi> {
    (SERVED.iter().copied().chain([BETWEEN_BROKERS])).find(|row| row.api as i16 == key)
}

impl ServedApi {
    pub fn contains(self, version: i16) -> bool {
        (self.min..=self.max).contains(&version)
    }

    /// The entry in an ApiVersions response.
    pub fn advertised(self) -> ApiVersion {
        // Unless it sees Produce 0, older librdkafka sends every batch uncompressed. Kafka also
        // lists that version without serving it.
        let min = if self.api == ApiKey::Produce {
            0
        } else {
            self.min
        };
        ApiVersion::default()
            .with_api_key(self.api as i16)
            .with_min_version(min)
            .with_max_version(self.max)
    }
}
