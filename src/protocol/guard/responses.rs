//! The schemas of the responses that a client reads.

use kafka_protocol::messages::*;

use super::schema::schemas;

schemas! {
    for Response;
    ProduceResponse {
        responses: [{
            name: string = 0..=12, topic_id: uuid = 13..,
            partition_responses: [{
                index: i32, error_code: i16, base_offset: i64, log_append_time_ms: i64,
                log_start_offset: i64 = 5..,
                record_errors: [{ batch_index: i32, batch_index_error_message: string }] = 8..,
                error_message: string = 8..,
                current_leader(0): { leader_id: i32, leader_epoch: i32 } = 10..,
            }],
        }],
        throttle_time_ms: i32,
        node_endpoints(0): [{ node_id: i32, host: string, port: i32, rack: string }] = 10..,
    }
    FetchResponse {
        throttle_time_ms: i32, error_code: i16 = 7.., session_id: i32 = 7..,
        responses: [{
            topic: string = 0..=12, topic_id: uuid = 13..,
            partitions: [{
                partition_index: i32, error_code: i16, high_watermark: i64, last_stable_offset: i64,
                log_start_offset: i64 = 5..,
                diverging_epoch(0): { epoch: i32, end_offset: i64 } = 12..,
                current_leader(1): { leader_id: i32, leader_epoch: i32 } = 12..,
                snapshot_id(2): { end_offset: i64, epoch: i32 } = 12..,
                aborted_transactions: [{ producer_id: i64, first_offset: i64 }],
                preferred_read_replica: i32 = 11.., records: bytes,
            }],
        }],
        node_endpoints(0): [{ node_id: i32, host: string, port: i32, rack: string }] = 16..,
    }
    ListOffsetsResponse {
        throttle_time_ms: i32 = 2..,
        topics: [{
            name: string,
            partitions: [{
                partition_index: i32, error_code: i16, timestamp: i64, offset: i64,
                leader_epoch: i32 = 4..,
            }],
        }],
    }
    MetadataResponse {
        throttle_time_ms: i32 = 3..,
        brokers: [{ node_id: i32, host: string, port: i32, rack: string = 1.. }],
        cluster_id: string = 2.., controller_id: i32 = 1..,
        topics: [{
            error_code: i16, name: string, topic_id: uuid = 10.., is_internal: bool = 1..,
            partitions: [{
                error_code: i16, partition_index: i32, leader_id: i32, leader_epoch: i32 = 7..,
                replica_nodes: [i32], isr_nodes: [i32], offline_replicas: [i32] = 5..,
            }],
            topic_authorized_operations: i32 = 8..,
        }],
        cluster_authorized_operations: i32 = 8..=10, error_code: i16 = 13..,
    }
    OffsetCommitResponse {
        throttle_time_ms: i32 = 3..,
        topics: [{
            name: string = 0..=9, topic_id: uuid = 10..,
            partitions: [{ partition_index: i32, error_code: i16 }],
        }],
    }
    OffsetFetchResponse {
        throttle_time_ms: i32 = 3..,
        topics: [{
            name: string,
            partitions: [{
                partition_index: i32, committed_offset: i64, committed_leader_epoch: i32 = 5..,
                metadata: string, error_code: i16,
            }],
        }] = 0..=7,
        error_code: i16 = 2..=7,
        groups: [{
            group_id: string,
            topics: [{
                name: string = 0..=9, topic_id: uuid = 10..,
                partitions: [{
                    partition_index: i32, committed_offset: i64, committed_leader_epoch: i32,
                    metadata: string, error_code: i16,
                }],
            }],
            error_code: i16,
        }] = 8..,
    }
    FindCoordinatorResponse {
        throttle_time_ms: i32 = 1.., error_code: i16 = 0..=3, error_message: string = 1..=3,
        node_id: i32 = 0..=3, host: string = 0..=3, port: i32 = 0..=3,
        coordinators: [{
            key: string, node_id: i32, host: string, port: i32, error_code: i16,
            error_message: string,
        }] = 4..,
    }
    JoinGroupResponse {
        throttle_time_ms: i32 = 2.., error_code: i16, generation_id: i32,
        protocol_type: string = 7.., protocol_name: string, leader: string,
        skip_assignment: bool = 9.., member_id: string,
        members: [{ member_id: string, group_instance_id: string = 5.., metadata: bytes }],
    }
    HeartbeatResponse {
        throttle_time_ms: i32 = 1.., error_code: i16,
    }
    LeaveGroupResponse {
        throttle_time_ms: i32 = 1.., error_code: i16,
        members: [{ member_id: string, group_instance_id: string, error_code: i16 }] = 3..,
    }
    SyncGroupResponse {
        throttle_time_ms: i32 = 1.., error_code: i16, protocol_type: string = 5..,
        protocol_name: string = 5.., assignment: bytes,
    }
    TxnOffsetCommitResponse {
        throttle_time_ms: i32,
        topics: [{
            name: string = 0..=5, topic_id: uuid = 6..,
            partitions: [{ partition_index: i32, error_code: i16 }],
        }],
    }
    ConsumerGroupHeartbeatResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string, member_id: string,
        member_epoch: i32, heartbeat_interval_ms: i32,
        assignment: ({ topic_partitions: [{ topic_id: uuid, partitions: [i32] }] }),
    }
    ConsumerGroupDescribeResponse {
        throttle_time_ms: i32,
        groups: [{
            error_code: i16, error_message: string, group_id: string, group_state: string,
            group_epoch: i32, assignment_epoch: i32, assignor_name: string,
            members: [{
                member_id: string, instance_id: string, rack_id: string, member_epoch: i32,
                client_id: string, client_host: string, subscribed_topic_names: [string],
                subscribed_topic_regex: string,
                assignment: {
                    topic_partitions: [{ topic_id: uuid, topic_name: string, partitions: [i32] }],
                },
                target_assignment: {
                    topic_partitions: [{ topic_id: uuid, topic_name: string, partitions: [i32] }],
                },
                member_type: i8 = 1..,
            }],
            authorized_operations: i32,
        }],
    }
    DescribeGroupsResponse {
        throttle_time_ms: i32 = 1..,
        groups: [{
            error_code: i16, error_message: string = 6.., group_id: string, group_state: string,
            protocol_type: string, protocol_data: string,
            members: [{
                member_id: string, group_instance_id: string = 4.., client_id: string,
                client_host: string, member_metadata: bytes, member_assignment: bytes,
            }],
            authorized_operations: i32 = 3..,
        }],
    }
    ListGroupsResponse {
        throttle_time_ms: i32 = 1.., error_code: i16,
        groups: [{
            group_id: string, protocol_type: string, group_state: string = 4..,
            group_type: string = 5..,
        }],
    }
    SaslHandshakeResponse {
        error_code: i16, mechanisms: [string],
    }
    SaslAuthenticateResponse {
        error_code: i16, error_message: string, auth_bytes: bytes, session_lifetime_ms: i64 = 1..,
    }
    ApiVersionsResponse {
        error_code: i16, api_keys: [{ api_key: i16, min_version: i16, max_version: i16 }],
        throttle_time_ms: i32 = 1..,
        supported_features(0): [{ name: string, min_version: i16, max_version: i16 }] = 3..,
        finalized_features_epoch(1): i64 = 3..,
        finalized_features(2): [{
            name: string, max_version_level: i16, min_version_level: i16,
        }] = 3..,
        zk_migration_ready(3): bool = 3..,
    }
    CreateTopicsResponse {
        throttle_time_ms: i32,
        topics: [{
            name: string, topic_id: uuid = 7.., error_code: i16, error_message: string,
            topic_config_error_code(0): i16 = 5.., num_partitions: i32 = 5..,
            replication_factor: i16 = 5..,
            configs: [{
                name: string, value: string, read_only: bool, config_source: i8, is_sensitive: bool,
            }] = 5..,
        }],
    }
    DeleteTopicsResponse {
        throttle_time_ms: i32,
        responses: [{
            name: string, topic_id: uuid = 6.., error_code: i16, error_message: string = 5..,
        }],
    }
    DeleteRecordsResponse {
        throttle_time_ms: i32,
        topics: [{
            name: string,
            partitions: [{ partition_index: i32, low_watermark: i64, error_code: i16 }],
        }],
    }
    InitProducerIdResponse {
        throttle_time_ms: i32, error_code: i16, producer_id: i64, producer_epoch: i16,
        ongoing_txn_producer_id: i64 = 6.., ongoing_txn_producer_epoch: i16 = 6..,
    }
    AddPartitionsToTxnResponse {
        throttle_time_ms: i32, error_code: i16 = 4..,
        results_by_transaction: [{
            transactional_id: string,
            topic_results: [{
                name: string,
                results_by_partition: [{ partition_index: i32, partition_error_code: i16 }],
            }],
        }] = 4..,
        results_by_topic_v3_and_below: [{
            name: string,
            results_by_partition: [{ partition_index: i32, partition_error_code: i16 }],
        }] = 0..=3,
    }
    AddOffsetsToTxnResponse {
        throttle_time_ms: i32, error_code: i16,
    }
    EndTxnResponse {
        throttle_time_ms: i32, error_code: i16, producer_id: i64 = 5.., producer_epoch: i16 = 5..,
    }
    DescribeTransactionsResponse {
        throttle_time_ms: i32,
        transaction_states: [{
            error_code: i16, transactional_id: string, transaction_state: string,
            transaction_timeout_ms: i32, transaction_start_time_ms: i64, producer_id: i64,
            producer_epoch: i16, topics: [{ topic: string, partitions: [i32] }],
        }],
    }
    ListTransactionsResponse {
        throttle_time_ms: i32, error_code: i16, unknown_state_filters: [string],
        transaction_states: [{ transactional_id: string, producer_id: i64, transaction_state: string }],
    }
    WriteTxnMarkersResponse {
        markers: [{
            producer_id: i64,
            topics: [{ name: string, partitions: [{ partition_index: i32, error_code: i16 }] }],
        }],
    }
    OffsetForLeaderEpochResponse {
        throttle_time_ms: i32,
        topics: [{
            topic: string,
            partitions: [{ error_code: i16, partition: i32, leader_epoch: i32, end_offset: i64 }],
        }],
    }
    DescribeAclsResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string,
        resources: [{
            resource_type: i8, resource_name: string, pattern_type: i8,
            acls: [{ principal: string, host: string, operation: i8, permission_type: i8 }],
        }],
    }
    CreateAclsResponse {
        throttle_time_ms: i32, results: [{ error_code: i16, error_message: string }],
    }
    DeleteAclsResponse {
        throttle_time_ms: i32,
        filter_results: [{
            error_code: i16, error_message: string,
            matching_acls: [{
                error_code: i16, error_message: string, resource_type: i8, resource_name: string,
                pattern_type: i8, principal: string, host: string, operation: i8,
                permission_type: i8,
            }],
        }],
    }
    DescribeConfigsResponse {
        throttle_time_ms: i32,
        results: [{
            error_code: i16, error_message: string, resource_type: i8, resource_name: string,
            configs: [{
                name: string, value: string, read_only: bool, config_source: i8, is_sensitive: bool,
                synonyms: [{ name: string, value: string, source: i8 }], config_type: i8 = 3..,
                documentation: string = 3..,
            }],
        }],
    }
    AlterConfigsResponse {
        throttle_time_ms: i32,
        responses: [{
            error_code: i16, error_message: string, resource_type: i8, resource_name: string,
        }],
    }
    EnvelopeResponse {
        response_data: bytes, error_code: i16,
    }
    ShareGroupHeartbeatResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string, member_id: string,
        member_epoch: i32, heartbeat_interval_ms: i32,
        assignment: ({ topic_partitions: [{ topic_id: uuid, partitions: [i32] }] }),
    }
    ShareGroupDescribeResponse {
        throttle_time_ms: i32,
        groups: [{
            error_code: i16, error_message: string, group_id: string, group_state: string,
            group_epoch: i32, assignment_epoch: i32, assignor_name: string,
            members: [{
                member_id: string, rack_id: string, member_epoch: i32, client_id: string,
                client_host: string, subscribed_topic_names: [string],
                assignment: {
                    topic_partitions: [{ topic_id: uuid, topic_name: string, partitions: [i32] }],
                },
            }],
            authorized_operations: i32,
        }],
    }
    ShareFetchResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string,
        acquisition_lock_timeout_ms: i32,
        responses: [{
            topic_id: uuid,
            partitions: [{
                partition_index: i32, error_code: i16, error_message: string,
                acknowledge_error_code: i16, acknowledge_error_message: string,
                current_leader: { leader_id: i32, leader_epoch: i32 }, records: bytes,
                acquired_records: [{ first_offset: i64, last_offset: i64, delivery_count: i16 }],
            }],
        }],
        node_endpoints: [{ node_id: i32, host: string, port: i32, rack: string }],
    }
    ShareAcknowledgeResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string,
        acquisition_lock_timeout_ms: i32 = 2..,
        responses: [{
            topic_id: uuid,
            partitions: [{
                partition_index: i32, error_code: i16, error_message: string,
                current_leader: { leader_id: i32, leader_epoch: i32 },
            }],
        }],
        node_endpoints: [{ node_id: i32, host: string, port: i32, rack: string }],
    }
    DescribeShareGroupOffsetsResponse {
        throttle_time_ms: i32,
        groups: [{
            group_id: string,
            topics: [{
                topic_name: string, topic_id: uuid,
                partitions: [{
                    partition_index: i32, start_offset: i64, leader_epoch: i32, lag: i64 = 1..,
                    error_code: i16, error_message: string,
                }],
            }],
            error_code: i16, error_message: string,
        }],
    }
    AlterShareGroupOffsetsResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string,
        responses: [{
            topic_name: string, topic_id: uuid,
            partitions: [{ partition_index: i32, error_code: i16, error_message: string }],
        }],
    }
    DeleteShareGroupOffsetsResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string,
        responses: [{ topic_name: string, topic_id: uuid, error_code: i16, error_message: string }],
    }
    AlterReplicaLogDirsResponse {
        throttle_time_ms: i32,
        results: [{ topic_name: string, partitions: [{ partition_index: i32, error_code: i16 }] }],
    }
    DescribeLogDirsResponse {
        throttle_time_ms: i32, error_code: i16 = 3..,
        results: [{
            error_code: i16, log_dir: string,
            topics: [{
                name: string,
                partitions: [{
                    partition_index: i32, partition_size: i64, offset_lag: i64, is_future_key: bool,
                }],
            }],
            total_bytes: i64 = 4.., usable_bytes: i64 = 4.., is_cordoned: bool = 5..,
        }],
    }
    CreatePartitionsResponse {
        throttle_time_ms: i32, results: [{ name: string, error_code: i16, error_message: string }],
    }
    DeleteGroupsResponse {
        throttle_time_ms: i32,
        results: [{ group_id: string, error_code: i16, error_message: string = 3.. }],
    }
    ElectLeadersResponse {
        throttle_time_ms: i32, error_code: i16 = 1..,
        replica_election_results: [{
            topic: string,
            partition_result: [{ partition_id: i32, error_code: i16, error_message: string }],
        }],
    }
    IncrementalAlterConfigsResponse {
        throttle_time_ms: i32,
        responses: [{
            error_code: i16, error_message: string, resource_type: i8, resource_name: string,
        }],
    }
    AlterPartitionReassignmentsResponse {
        throttle_time_ms: i32, allow_replication_factor_change: bool = 1.., error_code: i16,
        error_message: string,
        responses: [{
            name: string,
            partitions: [{ partition_index: i32, error_code: i16, error_message: string }],
        }],
    }
    ListPartitionReassignmentsResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string,
        topics: [{
            name: string,
            partitions: [{
                partition_index: i32, replicas: [i32], adding_replicas: [i32],
                removing_replicas: [i32],
            }],
        }],
    }
    OffsetDeleteResponse {
        error_code: i16, throttle_time_ms: i32,
        topics: [{ name: string, partitions: [{ partition_index: i32, error_code: i16 }] }],
    }
    DescribeUserScramCredentialsResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string,
        results: [{
            user: string, error_code: i16, error_message: string,
            credential_infos: [{ mechanism: i8, iterations: i32 }],
        }],
    }
    AlterUserScramCredentialsResponse {
        throttle_time_ms: i32, results: [{ user: string, error_code: i16, error_message: string }],
    }
    DescribeClientQuotasResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string,
        entries: [{
            entity: [{ entity_type: string, entity_name: string }],
            values: [{ key: string, value: f64 }],
        }],
    }
    AlterClientQuotasResponse {
        throttle_time_ms: i32,
        entries: [{
            error_code: i16, error_message: string,
            entity: [{ entity_type: string, entity_name: string }],
        }],
    }
    DescribeQuorumResponse {
        error_code: i16, error_message: string = 2..,
        topics: [{
            topic_name: string,
            partitions: [{
                partition_index: i32, error_code: i16, error_message: string = 2.., leader_id: i32,
                leader_epoch: i32, high_watermark: i64,
                current_voters: [{
                    replica_id: i32, replica_directory_id: uuid = 2.., log_end_offset: i64,
                    last_fetch_timestamp: i64 = 1.., last_caught_up_timestamp: i64 = 1..,
                }],
                observers: [{
                    replica_id: i32, replica_directory_id: uuid = 2.., log_end_offset: i64,
                    last_fetch_timestamp: i64 = 1.., last_caught_up_timestamp: i64 = 1..,
                }],
            }],
        }],
        nodes: [{ node_id: i32, listeners: [{ name: string, host: string, port: u16 }] }] = 2..,
    }
    DescribeClusterResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string, endpoint_type: i8 = 1..,
        cluster_id: string, controller_id: i32,
        brokers: [{ broker_id: i32, host: string, port: i32, rack: string, is_fenced: bool = 2.. }],
        cluster_authorized_operations: i32,
    }
    DescribeProducersResponse {
        throttle_time_ms: i32,
        topics: [{
            name: string,
            partitions: [{
                partition_index: i32, error_code: i16, error_message: string,
                active_producers: [{
                    producer_id: i64, producer_epoch: i32, last_sequence: i32, last_timestamp: i64,
                    coordinator_epoch: i32, current_txn_start_offset: i64,
                }],
            }],
        }],
    }
    UpdateFeaturesResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string,
        results: [{ feature: string, error_code: i16, error_message: string }] = 0..=1,
    }
    ListConfigResourcesResponse {
        throttle_time_ms: i32, error_code: i16,
        config_resources: [{ resource_name: string, resource_type: i8 = 1.. }],
    }
    AddRaftVoterResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string,
    }
    RemoveRaftVoterResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string,
    }
    UnregisterBrokerResponse {
        throttle_time_ms: i32, error_code: i16, error_message: string,
    }
    DescribeTopicPartitionsResponse {
        throttle_time_ms: i32,
        topics: [{
            error_code: i16, name: string, topic_id: uuid, is_internal: bool,
            partitions: [{
                error_code: i16, partition_index: i32, leader_id: i32, leader_epoch: i32,
                replica_nodes: [i32], isr_nodes: [i32], eligible_leader_replicas: [i32],
                last_known_elr: [i32], offline_replicas: [i32],
            }],
            topic_authorized_operations: i32,
        }],
        next_cursor: ({ topic_name: string, partition_index: i32 }),
    }
}
