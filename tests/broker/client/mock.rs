//! A cluster of three brokers in memory, with one topic and faults on demand. It checks producers'
//! sequences by Kafka's rules, and serves only old versions, so that negotiation is tested too.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use hayase::protocol::batch::{BatchHeader, HEADER_BYTES};
use hayase::protocol::frame::{RawRequest, decode_body, encode_response, parse_request};
use hayase::protocol::{ErrorCode, Offset};
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::*;

use crate::support::{message, stored_records, text, topic_name};

pub const TOPIC: &str = "mock";
pub const STREAMS_GROUP: &str = "counter";
const BROKERS: usize = 3;

/// What befalls one produced batch.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    None,
    Refuse(ErrorCode),
    WriteThenRefuse(ErrorCode),
    HangUp,
    WriteThenHangUp,
    /// The next broker becomes the leader, and this one refuses.
    MoveLeader,
    /// The leader steps down with the batch written but not yet acknowledged.
    WriteThenMoveLeader,
}

/// A bit that is wrong whenever its batch is fetched.
#[derive(Clone, Copy)]
pub struct Flip {
    pub batch: usize,
    pub bit: usize,
}

#[derive(Default)]
pub struct Partition {
    pub leader: Option<usize>,
    epoch: i32,
    pub batches: Vec<Bytes>,
    pub flip: Option<Flip>,
    /// The offset of each fetch.
    pub fetched: Vec<i64>,
    /// The last five batches of each producer.
    producers: HashMap<i64, VecDeque<BatchHeader>>,
}

#[derive(Default)]
pub struct State {
    pub partitions: Vec<Partition>,
    pub faults: VecDeque<Fault>,
    /// Fetch replies are cut off after this many bytes past their first batch.
    pub fetch_tail_bytes: usize,
    pub producer_ids: i64,
    /// The number of batches in each Produce request.
    pub requests: Vec<usize>,
    /// What each reply to Produce and Fetch asks for. It also brings the versions that obey it.
    pub throttle_ms: i32,
    /// When each request came.
    pub arrivals: Vec<(ApiKey, Instant)>,
    /// The replies to DeleteAcls, in turn.
    pub acl_deletions: VecDeque<DeleteAclsResponse>,
    /// The state of [`STREAMS_GROUP`], which has committed offset 3 of 10 in partition 0.
    pub streams_state: &'static str,
    pub controller: i32,
    /// Where Metadata says that the brokers are.
    pub addresses: Vec<SocketAddr>,
    stopped: bool,
}

pub struct Mock(Arc<Mutex<State>>);

impl Mock {
    pub fn start(partitions: usize) -> Self {
        let listeners = [(); BROKERS].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let state = Arc::new(Mutex::new(State {
            partitions: (0..partitions)
                .map(|index| Partition {
                    leader: Some(index % BROKERS),
                    ..Partition::default()
                })
                .collect(),
            addresses: listeners
                .iter()
                .map(|listener| listener.local_addr().unwrap())
                .collect(),
            ..State::default()
        }));
        for (node, listener) in listeners.into_iter().enumerate() {
            let state = state.clone();
            thread::spawn(move || {
                for stream in listener
                    .incoming()
                    .flatten()
                    .take_while(|_| !state.lock().unwrap().stopped)
                {
                    let state = state.clone();
                    thread::spawn(move || serve(stream, node, &state));
                }
            });
        }
        Self(state)
    }

    pub fn address(&self) -> String {
        self.state().addresses[0].to_string()
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// The values of a partition, as numbers.
    pub fn numbers(&self, partition: usize) -> Vec<i32> {
        let records = stored_records(&self.state().partitions[partition].batches.concat());
        records
            .iter()
            .map(|record| {
                str::from_utf8(record.value.as_ref().unwrap())
                    .unwrap()
                    .parse()
                    .unwrap()
            })
            .collect()
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        let Ok(mut state) = self.0.lock() else { return };
        state.stopped = true;
        // Ends the waits for the next connection.
        state
            .addresses
            .iter()
            .for_each(|address| drop(TcpStream::connect(address)));
    }
}

fn serve(mut stream: TcpStream, node: usize, state: &Mutex<State>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    loop {
        let mut length = [0; 4];
        stream.read_exact(&mut length)?;
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        stream.read_exact(&mut frame)?;
        let request = parse_request(frame.into()).unwrap();
        if request.api == ApiKey::Fetch {
            // Stands in for the long poll.
            thread::sleep(Duration::from_millis(2));
        }
        let Some(reply) = state.lock().unwrap().answer(node, &request) else {
            return Ok(());
        };
        stream.write_all(&reply)?;
    }
}

impl State {
    fn answer(&mut self, node: usize, request: &RawRequest) -> Option<BytesMut> {
        let mut out = BytesMut::new();
        macro_rules! reply {
            ($response:expr) => {
                encode_response(
                    &mut out,
                    request.correlation_id,
                    request.version,
                    &$response,
                )
                .unwrap()
            };
        }
        self.arrivals.push((request.api, Instant::now()));
        let throttles = self.throttle_ms > 0;
        match request.api {
            ApiKey::ApiVersions => {
                let served = [
                    (ApiKey::Metadata, 7),
                    (ApiKey::Produce, if throttles { 6 } else { 4 }),
                    (ApiKey::Fetch, if throttles { 8 } else { 5 }),
                    (ApiKey::InitProducerId, 0),
                    (ApiKey::DeleteAcls, 1),
                    (ApiKey::CreateTopics, 4),
                    (ApiKey::FindCoordinator, 2),
                    (ApiKey::DescribeGroups, 4),
                    (ApiKey::ListGroups, 5),
                    (ApiKey::OffsetFetch, 5),
                    (ApiKey::ListOffsets, 2),
                ];
                let served = served.map(|(key, newest)| {
                    ApiVersion::default()
                        .with_api_key(key as i16)
                        .with_max_version(newest)
                });
                reply!(ApiVersionsResponse::default().with_api_keys(served.into()));
            }
            ApiKey::Metadata => reply!(self.metadata()),
            ApiKey::InitProducerId => {
                self.producer_ids += 1;
                reply!(
                    InitProducerIdResponse::default().with_producer_id(self.producer_ids.into())
                );
            }
            ApiKey::Produce => reply!(self.produce(node, decode_body(request).unwrap())?),
            ApiKey::Fetch => reply!(self.fetch(node, &decode_body(request).unwrap())),
            ApiKey::DeleteAcls => reply!(self.acl_deletions.pop_front()?),
            ApiKey::CreateTopics => {
                let result = message!(create_topics_response::CreatableTopicResult;
                    error_code: ErrorCode::RequestTimedOut.code());
                reply!(message!(CreateTopicsResponse; topics: vec![result]));
            }
            ApiKey::FindCoordinator => reply!(message!(FindCoordinatorResponse;
                host: text("127.0.0.1"), port: self.addresses[0].port().into())),
            // As Kafka answers for a streams group.
            ApiKey::DescribeGroups => {
                let group = message!(describe_groups_response::DescribedGroup;
                    error_code: ErrorCode::GroupIdNotFound.code());
                reply!(message!(DescribeGroupsResponse; groups: vec![group]));
            }
            ApiKey::ListGroups => {
                let group = message!(list_groups_response::ListedGroup;
                    group_id: GroupId(text(STREAMS_GROUP)), group_state: text(self.streams_state),
                    protocol_type: text("streams"), group_type: text("streams"));
                reply!(message!(ListGroupsResponse; groups: vec![group]));
            }
            ApiKey::OffsetFetch => {
                let partition = message!(offset_fetch_response::OffsetFetchResponsePartition;
                    committed_offset: 3);
                let topic = message!(offset_fetch_response::OffsetFetchResponseTopic;
                    name: topic_name(TOPIC), partitions: vec![partition]);
                reply!(message!(OffsetFetchResponse; topics: vec![topic]));
            }
            ApiKey::ListOffsets => {
                let asked: ListOffsetsRequest = decode_body(request).unwrap();
                let is_for_end = asked.topics[0].partitions[0].timestamp == -1;
                let partition = message!(list_offsets_response::ListOffsetsPartitionResponse;
                    offset: if is_for_end { 10 } else { 0 });
                let topic = message!(list_offsets_response::ListOffsetsTopicResponse;
                    name: topic_name(TOPIC), partitions: vec![partition]);
                reply!(message!(ListOffsetsResponse; topics: vec![topic]));
            }
            other => panic!("{other:?} was not advertised"),
        }
        Some(out)
    }

    fn metadata(&self) -> MetadataResponse {
        let brokers = (0..).zip(&self.addresses).map(|(id, address)| {
            MetadataResponseBroker::default()
                .with_node_id(BrokerId(id))
                .with_host(text("127.0.0.1"))
                .with_port(address.port().into())
        });
        let partitions = (0..).zip(&self.partitions).map(|(index, partition)| {
            MetadataResponsePartition::default()
                .with_partition_index(index)
                .with_leader_id(BrokerId(partition.leader.map_or(-1, |node| node as i32)))
                .with_leader_epoch(partition.epoch)
        });
        let topic = MetadataResponseTopic::default()
            .with_name(Some(topic_name(TOPIC)))
            .with_partitions(partitions.collect());
        MetadataResponse::default()
            .with_brokers(brokers.collect())
            .with_controller_id(BrokerId(self.controller))
            .with_topics(vec![topic])
    }

    fn produce(&mut self, node: usize, request: ProduceRequest) -> Option<ProduceResponse> {
        let mut responses = Vec::new();
        self.requests
            .push(request.topic_data[0].partition_data.len());
        for data in &request.topic_data[0].partition_data {
            let partition = &mut self.partitions[data.index as usize];
            let outcome = if partition.leader == Some(node) {
                partition.suffer(
                    self.faults.pop_front().unwrap_or(Fault::None),
                    data.records.as_ref().unwrap(),
                )?
            } else {
                Err(ErrorCode::NotLeaderOrFollower)
            };
            let response = PartitionProduceResponse::default()
                .with_index(data.index)
                .with_base_offset(outcome.unwrap_or(-1));
            responses.push(response.with_error_code(outcome.err().map_or(0, |code| code.code())));
        }
        let topic = TopicProduceResponse::default()
            .with_name(topic_name(TOPIC))
            .with_partition_responses(responses);
        Some(
            ProduceResponse::default()
                .with_responses(vec![topic])
                .with_throttle_time_ms(self.throttle_ms),
        )
    }

    fn fetch(&mut self, node: usize, request: &FetchRequest) -> FetchResponse {
        let partitions = request.topics[0].partitions.iter().map(|asked| {
            let partition = &mut self.partitions[asked.partition as usize];
            partition.fetched.push(asked.fetch_offset);
            let data = PartitionData::default()
                .with_partition_index(asked.partition)
                .with_high_watermark(partition.end());
            if partition.leader != Some(node) {
                return data.with_error_code(ErrorCode::NotLeaderOrFollower.code());
            }
            let first = partition
                .batches
                .partition_point(|batch| end_of(batch) <= asked.fetch_offset);
            let mut bytes = partition.batches[first..].concat();
            if let Some(Flip { batch, bit }) = partition.flip.filter(|flip| flip.batch >= first) {
                let before: usize = partition.batches[first..batch].iter().map(Bytes::len).sum();
                bytes[before + bit / 8] ^= 1 << (bit % 8);
            }
            bytes.truncate(
                partition.batches.get(first).map_or(0, Bytes::len) + self.fetch_tail_bytes,
            );
            data.with_records(Some(bytes.into()))
        });
        let topic = FetchableTopicResponse::default()
            .with_topic(topic_name(TOPIC))
            .with_partitions(partitions.collect());
        FetchResponse::default()
            .with_responses(vec![topic])
            .with_throttle_time_ms(self.throttle_ms)
    }
}

fn end_of(batch: &Bytes) -> i64 {
    BatchHeader::parse(batch).unwrap().last_offset().0 + 1
}

impl Partition {
    fn end(&self) -> i64 {
        self.batches.last().map_or(0, end_of)
    }

    pub fn move_leader(&mut self) {
        self.leader = Some(self.leader.map_or(0, |node| (node + 1) % BROKERS));
        self.epoch += 1;
    }

    /// `None` closes the connection.
    fn suffer(&mut self, fault: Fault, batch: &Bytes) -> Option<Result<i64, ErrorCode>> {
        match fault {
            Fault::None => Some(self.append(batch)),
            Fault::Refuse(code) => Some(Err(code)),
            Fault::WriteThenRefuse(code) => Some(self.append(batch).and(Err(code))),
            Fault::HangUp => None,
            Fault::WriteThenHangUp => self.append(batch).ok().and(None),
            Fault::MoveLeader | Fault::WriteThenMoveLeader => {
                if let Fault::WriteThenMoveLeader = fault {
                    let _ = self.append(batch);
                }
                self.move_leader();
                Some(Err(ErrorCode::NotLeaderOrFollower))
            }
        }
    }

    pub fn append(&mut self, batch: &[u8]) -> Result<i64, ErrorCode> {
        let header = BatchHeader {
            base_offset: Offset(self.end()),
            ..BatchHeader::parse(batch).unwrap()
        };
        assert_eq!(header.crc, header.checksum(&batch[HEADER_BYTES..]));
        if header.has_producer_id() {
            let recent = self.producers.entry(header.producer_id.0).or_default();
            let sequences = |header: &BatchHeader| (header.base_sequence, header.last_sequence());
            if let Some(original) = recent
                .iter()
                .find(|earlier| sequences(earlier) == sequences(&header))
            {
                return Ok(original.base_offset.0);
            }
            // Like Kafka, it takes any sequence from a producer that it does not know.
            if recent
                .back()
                .is_some_and(|last| last.last_sequence() + 1 != header.base_sequence)
            {
                return Err(ErrorCode::OutOfOrderSequenceNumber);
            }
            recent.push_back(header);
            recent.drain(..recent.len().saturating_sub(5));
        }
        self.batches
            .push([&header.encode(), &batch[HEADER_BYTES..]].concat().into());
        Ok(header.base_offset.0)
    }
}
