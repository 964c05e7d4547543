//! One blocking connection that sends any request at any version.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};

use bytes::{Bytes, BytesMut};
use hayase::protocol::ErrorCode;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    CreateTopicsRequest, MetadataRequest, OffsetCommitRequest, ResponseHeader, TopicName,
};
use kafka_protocol::protocol::{Decodable, HeaderVersion, Request, StrBytes};
use rustls::ClientConnection;
use uuid::Uuid;

use super::{DEADLINE, wait_until};

pub fn text(string: &str) -> StrBytes {
    string.to_owned().into()
}

pub fn topic_name(name: &str) -> TopicName {
    TopicName(text(name))
}

/// An error code as a value that reads well in a failed assertion.
pub fn error_of(code: i16) -> Option<ErrorCode> {
    ErrorCode::try_from_code(code)
}

/// Panics on whatever a test does not expect. The `try_` methods survive a lost connection.
pub struct Client {
    stream: TcpStream,
    tls: Option<Box<ClientConnection>>,
    next_correlation_id: i32,
}

impl Client {
    pub const ID: &str = "hayase-test";

    #[track_caller]
    pub fn connect(address: SocketAddr) -> Self {
        Self::try_connect(address).unwrap()
    }

    pub fn try_connect(address: SocketAddr) -> io::Result<Self> {
        Self::over(TcpStream::connect(address)?)
    }

    pub fn over(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(DEADLINE))?;
        stream.set_write_timeout(Some(DEADLINE))?;
        Ok(Self {
            stream,
            tls: None,
            next_correlation_id: 1,
        })
    }

    pub(super) fn start_tls(&mut self, mut tls: ClientConnection) -> io::Result<()> {
        while tls.is_handshaking() || tls.wants_write() {
            tls.complete_io(&mut self.stream)?;
        }
        self.tls = Some(Box::new(tls));
        Ok(())
    }

    pub fn tls(&mut self) -> &mut ClientConnection {
        self.tls.as_mut().expect("the connection has TLS")
    }

    fn input(&mut self) -> Box<dyn Read + '_> {
        match &mut self.tls {
            Some(tls) => Box::new(rustls::Stream::new(&mut **tls, &mut self.stream)),
            None => Box::new(&self.stream),
        }
    }

    pub fn stream(&self) -> &TcpStream {
        &self.stream
    }

    /// Sends a request and waits for its response.
    #[track_caller]
    pub fn call<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        self.try_call(version, request).unwrap()
    }

    #[track_caller]
    pub fn try_call<R: Request>(&mut self, version: i16, request: &R) -> io::Result<R::Response> {
        let correlation_id = self.try_send(version, request)?;
        self.try_receive::<R>(version, correlation_id)
    }

    /// Sends a request without waiting, and returns its correlation id.
    #[track_caller]
    pub fn send<R: Request>(&mut self, version: i16, request: &R) -> i32 {
        self.try_send(version, request).unwrap()
    }

    #[track_caller]
    pub fn try_send<R: Request>(&mut self, version: i16, request: &R) -> io::Result<i32> {
        let (correlation_id, frame) = self.frame(version, request);
        self.write_raw(&frame).map(|()| correlation_id)
    }

    /// The next correlation id, and the request's frame with its length, unsent.
    #[track_caller]
    pub fn frame<R: Request>(&mut self, version: i16, request: &R) -> (i32, Vec<u8>) {
        let id = self.next_correlation_id;
        self.next_correlation_id += 1;
        let mut frame = BytesMut::new();
        hayase::protocol::frame::encode_request(&mut frame, id, version, Self::ID, request)
            .unwrap();
        (id, frame.into())
    }

    /// Reads the next response, which must have this correlation id and no bytes to spare.
    #[track_caller]
    pub fn receive<R: Request>(&mut self, version: i16, correlation_id: i32) -> R::Response {
        self.try_receive::<R>(version, correlation_id).unwrap()
    }

    #[track_caller]
    pub fn try_receive<R: Request>(
        &mut self,
        version: i16,
        correlation_id: i32,
    ) -> io::Result<R::Response> {
        let mut frame = self.read_frame()?;
        let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version));
        assert_eq!(header.unwrap().correlation_id, correlation_id);
        let response = R::Response::decode(&mut frame, version).unwrap();
        assert!(
            frame.is_empty(),
            "{} bytes follow the response",
            frame.len()
        );
        Ok(response)
    }

    pub fn write_raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        let Some(tls) = &mut self.tls else {
            return self.stream.write_all(bytes);
        };
        let mut stream = rustls::Stream::new(&mut **tls, &mut self.stream);
        stream.write_all(bytes).and_then(|()| stream.flush())
    }

    /// The next frame, without its length.
    pub fn read_frame(&mut self) -> io::Result<Bytes> {
        let mut length = [0; 4];
        self.input().read_exact(&mut length)?;
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.input().read_exact(&mut frame)?;
        Ok(frame.into())
    }

    /// Waits for the broker to close the connection without another byte.
    #[track_caller]
    pub fn assert_closed(&mut self) {
        match self.input().read(&mut [0]) {
            Ok(0) => {}
            Ok(_) => panic!("the broker answered, and should have closed the connection"),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {}
            Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
        }
    }

    #[track_caller]
    pub fn create_topic(&mut self, name: &str, partitions: i32) -> Uuid {
        self.create_topic_with(name, partitions, &[])
    }

    /// Returns the topic's id.
    #[track_caller]
    pub fn create_topic_with(
        &mut self,
        name: &str,
        partitions: i32,
        configs: &[(&str, &str)],
    ) -> Uuid {
        let configs = configs.iter().map(|(key, value)| {
            CreatableTopicConfig::default()
                .with_name(text(key))
                .with_value(Some(text(value)))
        });
        let topic = CreatableTopic::default()
            .with_name(topic_name(name))
            .with_num_partitions(partitions)
            .with_replication_factor(1)
            .with_configs(configs.collect());
        let request = CreateTopicsRequest::default().with_topics(vec![topic]);
        let created = self.call(7, &request).topics.remove(0);
        assert_eq!(
            error_of(created.error_code),
            None,
            "{:?}",
            created.error_message
        );
        created.topic_id
    }

    /// From outside the group. It is tried until this broker is the coordinator and takes it.
    #[track_caller]
    pub fn commit(&mut self, group: &str, topic: &str, partition: i32, offset: i64) {
        let partition = OffsetCommitRequestPartition::default()
            .with_partition_index(partition)
            .with_committed_offset(offset);
        let topic = OffsetCommitRequestTopic::default()
            .with_name(topic_name(topic))
            .with_partitions(vec![partition]);
        let request = OffsetCommitRequest::default()
            .with_group_id(text(group).into())
            .with_topics(vec![topic]);
        wait_until("the commit", || {
            self.call(8, &request).topics[0].partitions[0].error_code == 0
        });
    }

    /// One topic's metadata. The topic is not created.
    #[track_caller]
    pub fn topic_metadata(&mut self, name: &str) -> MetadataResponseTopic {
        let topic = MetadataRequestTopic::default().with_name(Some(topic_name(name)));
        let request = MetadataRequest::default()
            .with_topics(Some(vec![topic]))
            .with_allow_auto_topic_creation(false);
        self.call(12, &request).topics.remove(0)
    }
}
