//! The schemas of the requests that a broker reads, and of the consumer protocol's payloads.

use kafka_protocol::messages::*;

use super::schema::schemas;

schemas! {
    for Request;
    ProduceRequest {
        transactional_id: string, acks: i16, timeout_ms: i32,
        topic_data: [{
            name: string = 0..=12, topic_id: uuid = 13..,
            partition_data: [{ index: i32, records: bytes }],
        }],
    }
    FetchRequest {
        cluster_id(0): string = 12.., replica_id: i32 = 0..=14,
        replica_state(1): { replica_id: i32, replica_epoch: i64 } = 15.., max_wait_ms: i32,
        min_bytes: i32, max_bytes: i32, isolation_level: i8, session_id: i32 = 7..,
        session_epoch: i32 = 7..,
        topics: [{
            topic: string = 0..=12, topic_id: uuid = 13..,
            partitions: [{
                partition: i32, current_leader_epoch: i32 = 9.., fetch_offset: i64,
                last_fetched_epoch: i32 = 12.., log_start_offset: i64 = 5..,
                partition_max_bytes: i32, replica_directory_id(0): uuid = 17..,
                high_watermark(1): i64 = 18..,
            }],
        }],
        forgotten_topics_data: [{
            topic: string = 0..=12, topic_id: uuid = 13.., partitions: [i32],
        }] = 7..,
        rack_id: string = 11..,
    }
    ListOffsetsRequest {
        replica_id: i32, isolation_level: i8 = 2..,
        topics: [{
            name: string,
            partitions: [{ partition_index: i32, current_leader_epoch: i32 = 4.., timestamp: i64 }],
        }],
        timeout_ms: i32 = 10..,
    }
    MetadataRequest {
        topics: [{ topic_id: uuid = 10.., name: string }], allow_auto_topic_creation: bool = 4..,
        include_cluster_authorized_operations: bool = 8..=10,
        include_topic_authorized_operations: bool = 8..,
    }
    OffsetCommitRequest {
        group_id: string, generation_id_or_member_epoch: i32, member_id: string,
        group_instance_id: string = 7.., retention_time_ms: i64 = 0..=4,
        topics: [{
            name: string = 0..=9, topic_id: uuid = 10..,
            partitions: [{
                partition_index: i32, committed_offset: i64, committed_leader_epoch: i32 = 6..,
                committed_metadata: string,
            }],
        }],
    }
    OffsetFetchRequest {
        group_id: string = 0..=7, topics: [{ name: string, partition_indexes: [i32] }] = 0..=7,
        groups: [{
            group_id: string, member_id: string = 9.., member_epoch: i32 = 9..,
            topics: [{ name: string = 0..=9, topic_id: uuid = 10.., partition_indexes: [i32] }],
        }] = 8..,
        require_stable: bool = 7..,
    }
    FindCoordinatorRequest {
        key: string = 0..=3, key_type: i8 = 1.., coordinator_keys: [string] = 4..,
    }
    JoinGroupRequest {
        group_id: string, session_timeout_ms: i32, rebalance_timeout_ms: i32 = 1..,
        member_id: string, group_instance_id: string = 5.., protocol_type: string,
        protocols: [{ name: string, metadata: bytes }], reason: string = 8..,
    }
    HeartbeatRequest {
        group_id: string, generation_id: i32, member_id: string, group_instance_id: string = 3..,
    }
    LeaveGroupRequest {
        group_id: string, member_id: string = 0..=2,
        members: [{ member_id: string, group_instance_id: string, reason: string = 5.. }] = 3..,
    }
    SyncGroupRequest {
        group_id: string, generation_id: i32, member_id: string, group_instance_id: string = 3..,
        protocol_type: string = 5.., protocol_name: string = 5..,
        assignments: [{ member_id: string, assignment: bytes }],
    }
    TxnOffsetCommitRequest {
        transactional_id: string, group_id: string, producer_id: i64, producer_epoch: i16,
        generation_id_or_member_epoch: i32 = 3.., member_id: string = 3..,
        group_instance_id: string = 3..,
        topics: [{
            name: string = 0..=5, topic_id: uuid = 6..,
            partitions: [{
                partition_index: i32, committed_offset: i64, committed_leader_epoch: i32 = 2..,
                committed_metadata: string,
            }],
        }],
    }
    ConsumerGroupHeartbeatRequest {
        group_id: string, member_id: string, member_epoch: i32, instance_id: string,
        rack_id: string, rebalance_timeout_ms: i32, subscribed_topic_names: [string],
        subscribed_topic_regex: string = 1.., server_assignor: string,
        topic_partitions: [{ topic_id: uuid, partitions: [i32] }],
    }
    ConsumerGroupDescribeRequest {
        group_ids: [string], include_authorized_operations: bool,
    }
    DescribeGroupsRequest {
        groups: [string], include_authorized_operations: bool = 3..,
    }
    ListGroupsRequest {
        states_filter: [string] = 4.., types_filter: [string] = 5..,
    }
    SaslHandshakeRequest {
        mechanism: string,
    }
    SaslAuthenticateRequest {
        auth_bytes: bytes,
    }
    ApiVersionsRequest {
        client_software_name: string = 3.., client_software_version: string = 3..,
        cluster_id: string = 5.., node_id: i32 = 5..,
    }
    CreateTopicsRequest {
        topics: [{
            name: string, num_partitions: i32, replication_factor: i16,
            assignments: [{ partition_index: i32, broker_ids: [i32] }],
            configs: [{ name: string, value: string }],
        }],
        timeout_ms: i32, validate_only: bool,
    }
    DeleteTopicsRequest {
        topics: [{ name: string, topic_id: uuid }] = 6.., topic_names: [string] = 0..=5,
        timeout_ms: i32,
    }
    DeleteRecordsRequest {
        topics: [{ name: string, partitions: [{ partition_index: i32, offset: i64 }] }],
        timeout_ms: i32,
    }
    InitProducerIdRequest {
        transactional_id: string, transaction_timeout_ms: i32, producer_id: i64 = 3..,
        producer_epoch: i16 = 3..,
    }
    AddPartitionsToTxnRequest {
        transactions: [{
            transactional_id: string, producer_id: i64, producer_epoch: i16, verify_only: bool,
            topics: [{ name: string, partitions: [i32] }],
        }] = 4..,
        v3_and_below_transactional_id: string = 0..=3, v3_and_below_producer_id: i64 = 0..=3,
        v3_and_below_producer_epoch: i16 = 0..=3,
        v3_and_below_topics: [{ name: string, partitions: [i32] }] = 0..=3,
    }
    AddOffsetsToTxnRequest {
        transactional_id: string, producer_id: i64, producer_epoch: i16, group_id: string,
    }
    EndTxnRequest {
        transactional_id: string, producer_id: i64, producer_epoch: i16, committed: bool,
    }
    DescribeTransactionsRequest {
        transactional_ids: [string],
    }
    ListTransactionsRequest {
        state_filters: [string], producer_id_filters: [i64], duration_filter: i64 = 1..,
        transactional_id_pattern: string = 2..,
    }
    OffsetForLeaderEpochRequest {
        replica_id: i32 = 3..,
        topics: [{
            topic: string,
            partitions: [{ partition: i32, current_leader_epoch: i32, leader_epoch: i32 }],
        }],
    }
    WriteTxnMarkersRequest {
        markers: [{
            producer_id: i64, producer_epoch: i16, transaction_result: bool,
            topics: [{ name: string, partition_indexes: [i32] }], coordinator_epoch: i32,
            transaction_version: i8 = 2..,
        }],
    }
    DescribeAclsRequest {
        resource_type_filter: i8, resource_name_filter: string, pattern_type_filter: i8,
        principal_filter: string, host_filter: string, operation: i8, permission_type: i8,
    }
    CreateAclsRequest {
        creations: [{
            resource_type: i8, resource_name: string, resource_pattern_type: i8, principal: string,
            host: string, operation: i8, permission_type: i8,
        }],
    }
    DeleteAclsRequest {
        filters: [{
            resource_type_filter: i8, resource_name_filter: string, pattern_type_filter: i8,
            principal_filter: string, host_filter: string, operation: i8, permission_type: i8,
        }],
    }
    DescribeConfigsRequest {
        resources: [{ resource_type: i8, resource_name: string, configuration_keys: [string] }],
        include_synonyms: bool, include_documentation: bool = 3..,
    }
    AlterConfigsRequest {
        resources: [{
            resource_type: i8, resource_name: string, configs: [{ name: string, value: string }],
        }],
        validate_only: bool,
    }
    EnvelopeRequest {
        request_data: bytes, request_principal: bytes, client_host_address: bytes,
    }
    ShareGroupHeartbeatRequest {
        group_id: string, member_id: string, member_epoch: i32, rack_id: string,
        subscribed_topic_names: [string],
    }
    ShareGroupDescribeRequest {
        group_ids: [string], include_authorized_operations: bool,
    }
    ShareFetchRequest {
        group_id: string, member_id: string, share_session_epoch: i32, max_wait_ms: i32,
        min_bytes: i32, max_bytes: i32, max_records: i32, batch_size: i32,
        share_acquire_mode: i8 = 2.., is_renew_ack: bool = 2..,
        topics: [{
            topic_id: uuid,
            partitions: [{
                partition_index: i32, partition_max_bytes: i32 = 0,
                acknowledgement_batches: [{
                    first_offset: i64, last_offset: i64, acknowledge_types: [i8],
                }],
            }],
        }],
        forgotten_topics_data: [{ topic_id: uuid, partitions: [i32] }],
    }
    ShareAcknowledgeRequest {
        group_id: string, member_id: string, share_session_epoch: i32, is_renew_ack: bool = 2..,
        topics: [{
            topic_id: uuid,
            partitions: [{
                partition_index: i32,
                acknowledgement_batches: [{
                    first_offset: i64, last_offset: i64, acknowledge_types: [i8],
                }],
            }],
        }],
    }
    DescribeShareGroupOffsetsRequest {
        groups: [{ group_id: string, topics: [{ topic_name: string, partitions: [i32] }] }],
    }
    AlterShareGroupOffsetsRequest {
        group_id: string,
        topics: [{ topic_name: string, partitions: [{ partition_index: i32, start_offset: i64 }] }],
    }
    DeleteShareGroupOffsetsRequest {
        group_id: string, topics: [{ topic_name: string }],
    }
    AlterReplicaLogDirsRequest {
        dirs: [{ path: string, topics: [{ name: string, partitions: [i32] }] }],
    }
    DescribeLogDirsRequest {
        topics: [{ topic: string, partitions: [i32] }],
    }
    CreatePartitionsRequest {
        topics: [{ name: string, count: i32, assignments: [{ broker_ids: [i32] }] }],
        timeout_ms: i32, validate_only: bool,
    }
    DeleteGroupsRequest {
        groups_names: [string],
    }
    ElectLeadersRequest {
        election_type: i8 = 1.., topic_partitions: [{ topic: string, partitions: [i32] }],
        timeout_ms: i32,
    }
    IncrementalAlterConfigsRequest {
        resources: [{
            resource_type: i8, resource_name: string,
            configs: [{ name: string, config_operation: i8, value: string }],
        }],
        validate_only: bool,
    }
    AlterPartitionReassignmentsRequest {
        timeout_ms: i32, allow_replication_factor_change: bool = 1..,
        topics: [{ name: string, partitions: [{ partition_index: i32, replicas: [i32] }] }],
    }
    ListPartitionReassignmentsRequest {
        timeout_ms: i32, topics: [{ name: string, partition_indexes: [i32] }],
    }
    OffsetDeleteRequest {
        group_id: string, topics: [{ name: string, partitions: [{ partition_index: i32 }] }],
    }
    DescribeUserScramCredentialsRequest {
        users: [{ name: string }],
    }
    AlterUserScramCredentialsRequest {
        deletions: [{ name: string, mechanism: i8 }],
        upsertions: [{
            name: string, mechanism: i8, iterations: i32, salt: bytes, salted_password: bytes,
        }],
    }
    DescribeClientQuotasRequest {
        components: [{ entity_type: string, match_type: i8, _match: string }], strict: bool,
    }
    AlterClientQuotasRequest {
        entries: [{
            entity: [{ entity_type: string, entity_name: string }],
            ops: [{ key: string, value: f64, remove: bool }],
        }],
        validate_only: bool,
    }
    DescribeQuorumRequest {
        topics: [{ topic_name: string, partitions: [{ partition_index: i32 }] }],
    }
    DescribeClusterRequest {
        include_cluster_authorized_operations: bool, endpoint_type: i8 = 1..,
        include_fenced_brokers: bool = 2..,
    }
    DescribeProducersRequest {
        topics: [{ name: string, partition_indexes: [i32] }],
    }
    UpdateFeaturesRequest {
        timeout_ms: i32,
        feature_updates: [{
            feature: string, max_version_level: i16, allow_downgrade: bool = 0, upgrade_type: i8 = 1..,
        }],
        validate_only: bool = 1..,
    }
    ListConfigResourcesRequest {
        resource_types: [i8] = 1..,
    }
    AddRaftVoterRequest {
        cluster_id: string, timeout_ms: i32, voter_id: i32, voter_directory_id: uuid,
        listeners: [{ name: string, host: string, port: u16 }], ack_when_committed: bool = 1..,
    }
    RemoveRaftVoterRequest {
        cluster_id: string, voter_id: i32, voter_directory_id: uuid,
    }
    UnregisterBrokerRequest {
        broker_id: i32,
    }
    DescribeTopicPartitionsRequest {
        topics: [{ name: string }], response_partition_limit: i32,
        cursor: ({ topic_name: string, partition_index: i32 }),
    }
}

schemas! {
    for Payload;
    ConsumerProtocolSubscription {
        topics: [string], user_data: bytes,
        owned_partitions: [{ topic: string, partitions: [i32] }] = 1.., generation_id: i32 = 2..,
        rack_id: string = 3..,
    }
    ConsumerProtocolAssignment {
        assigned_partitions: [{ topic: string, partitions: [i32] }], user_data: bytes,
    }
}
