//! A Kafka client for ordinary programs. It works with any Kafka-compatible cluster, blocks
//! rather than needing a runtime, and uses no io_uring.
//!
//! | To | Use |
//! |---|---|
//! | write records | [`Producer`] |
//! | write records and commit offsets atomically | [`TransactionalProducer`] |
//! | read chosen partitions, keeping offsets yourself | [`Consumer`] |
//! | share topics among the members of a group | [`GroupConsumer`] |
//! | take records from topics as from a queue | [`ShareConsumer`] |
//! | manage topics and groups | [`Admin`] |
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use hayase::client::{Consumer, ConsumerConfig, Position, Producer, ProducerConfig, ProducerRecord};
//!
//! let producer = Producer::connect(ProducerConfig::new("127.0.0.1:9092"))?;
//! let receipt = producer.send("greetings", ProducerRecord::new().value("hello"))?.wait()?;
//!
//! let mut consumer = Consumer::connect(ConsumerConfig::new("127.0.0.1:9092"))?;
//! consumer.assign("greetings", receipt.partition, Position::Start)?;
//! while let Some(record) = consumer.poll(Duration::from_secs(1))? {
//!     println!("{}: {:?}", record.offset(), record.value());
//! }
//! # Ok::<(), hayase::client::Error>(())
//! ```
#![warn(missing_docs)]

mod acknowledgement;
mod admin;
mod assignor;
mod background;
mod config;
mod consumer;
pub(crate) mod engine;
mod error;
mod group_consumer;
mod jump;
mod partitioner;
mod producer;
mod properties;
mod rebalance;
mod record;
mod share_consumer;
mod share_record;
mod transactional_producer;

pub use acknowledgement::{AcknowledgeType, FailedAcknowledgement};
#[cfg(feature = "cli")]
pub(crate) use admin::{
    ActiveProducer, ConfigResource, DescribedCluster, Election, GroupOffsets, LogDirUse,
    QuorumInfo, QuorumMember, Quota, QuotaEntity, ReplicaUse, TransactionInfo,
};
pub use admin::{
    Admin, BrokerInfo, ClusterInfo, GroupInfo, MemberInfo, NewTopic, PartitionInfo, Setting,
    ShareOffset, TopicInfo,
};
pub use assignor::Assignor;
pub use config::{
    Acks, AcquireMode, Compression, ConnectionConfig, ConsumerConfig, GroupConfig, GroupProtocol,
    IsolationLevel, OffsetReset, ProducerConfig, ShareConfig, TransactionalConfig,
};
pub use consumer::Consumer;
pub use error::{Error, ErrorKind};
pub use group_consumer::GroupConsumer;
pub use jump::{JumpCause, OffsetJump};
pub use partitioner::{Partitioner, Unplaced, partition_for_key};
pub use producer::{Delivery, Producer, Receipt};
pub(crate) use properties::is_a_name;
pub use rebalance::Rebalance;
pub use record::{Header, Position, ProducerRecord, Record, TopicPartition};
pub use share_consumer::ShareConsumer;
pub use share_record::{RecordLock, ShareRecord};
pub use transactional_producer::{Transaction, TransactionalProducer};
