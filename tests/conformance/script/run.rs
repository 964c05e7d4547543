//! One scene's connection to a broker, its names, and the recording of replies.

use std::fmt::Debug;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use kafka_protocol::messages::{DeleteTopicsRequest, GroupId, TopicName};
use kafka_protocol::protocol::Request;
use uuid::Uuid;

use super::{Transcript, reply};
use crate::support::{Client, error_of, message, text, topic_name, wait_until};

/// The id of no topic.
pub const UNKNOWN_ID: Uuid = Uuid::from_u128(0x1234_5678_1234_4234_8234_1234_5678_1234);

#[derive(Clone)]
pub struct Topic {
    pub name: TopicName,
    pub id: Uuid,
}

pub struct Run<'a> {
    /// For requests that only prepare a step. Their replies are not compared.
    pub client: Client,
    address: SocketAddr,
    scene: &'static str,
    /// In front of every name, so that a used broker will do. Replies are recorded without it.
    prefix: String,
    /// Text that the broker made up, with what to call it.
    aliases: Vec<(String, String)>,
    topics: Vec<TopicName>,
    transcript: &'a mut Transcript,
}

impl<'a> Run<'a> {
    pub fn new(address: SocketAddr, scene: &'static str, transcript: &'a mut Transcript) -> Self {
        Self {
            client: Client::connect(address),
            address,
            scene,
            prefix: format!("conformance-{:08x}-", fastrand::u32(..)),
            aliases: Vec::new(),
            topics: Vec::new(),
            transcript,
        }
    }

    pub fn connect(&self) -> Client {
        Client::connect(self.address)
    }

    /// The scene's name for a topic, which is deleted at the end if it then exists.
    pub fn name(&mut self, short: &str) -> TopicName {
        let name = topic_name(&format!("{}{short}", self.prefix));
        if !self.topics.contains(&name) {
            self.topics.push(name.clone());
        }
        name
    }

    pub fn group(&self, short: &str) -> GroupId {
        GroupId(text(&format!("{}{short}", self.prefix)))
    }

    pub fn owns(&self, name: &str) -> bool {
        name.starts_with(&self.prefix)
    }

    pub fn alias(&mut self, made_up: impl ToString, alias: &str) {
        let made_up = made_up.to_string();
        if !made_up.is_empty() && made_up != Uuid::nil().to_string() {
            self.aliases.push((made_up, format!("<{alias}>")));
        }
    }

    /// Creates a topic whose records never expire, and waits until all of the broker knows it.
    pub fn topic(&mut self, short: &str, partitions: i32, configs: &[(&str, &str)]) -> Topic {
        let name = self.name(short);
        let configs = [configs, &[("retention.ms", "-1")]].concat();
        let id = self.client.create_topic_with(&name, partitions, &configs);
        self.alias(id, &format!("id of {short}"));
        for partition in 0..partitions {
            wait_until("a new partition to serve", || {
                error_of(self.client.list_offset(&name, partition, -1).error_code).is_none()
            });
        }
        self.await_listing(&name, id);
        self.settle();
        Topic { name, id }
    }

    fn await_listing(&mut self, name: &str, id: Uuid) {
        wait_until("a new topic to be listed", || {
            self.client.topic_metadata(name).topic_id == id
        });
    }

    /// A topic that does not exist.
    pub fn missing_topic(&mut self) -> Topic {
        Topic {
            name: self.name("missing"),
            id: UNKNOWN_ID,
        }
    }

    /// Waits for earlier changes of metadata, which Kafka applies after it has answered.
    ///
    /// It takes them in batches, one after another. Metadata shows a batch at once, but quotas, users,
    /// ACLs and the group coordinator follow later. The first marker may share a batch with the changes.
    /// The second cannot, so once it is listed their batch is done.
    pub fn settle(&mut self) {
        for _ in 0..2 {
            // No scene owns it, so no recorded list has it.
            let marker = topic_name(&format!("marker-{}{}", self.prefix, self.topics.len()));
            let id = self.client.create_topic(&marker, 1);
            self.await_listing(&marker, id);
            self.topics.push(marker);
        }
    }

    pub fn delete_topics(self) {
        let request = message!(DeleteTopicsRequest; topic_names: self.topics, timeout_ms: 60_000);
        Client::connect(self.address).call(5, &request);
    }

    /// Sends a request and records the reply.
    pub fn ask<R>(&mut self, step: &str, version: i16, request: &R) -> R::Response
    where
        R: Request<Response: Debug + Default>,
    {
        self.ask_then(step, version, request, |_, _| {})
    }

    /// Lets `prepare` add aliases or drop what belongs to others before the reply is recorded.
    pub fn ask_then<R>(
        &mut self,
        step: &str,
        version: i16,
        request: &R,
        prepare: impl FnOnce(&mut Self, &mut R::Response),
    ) -> R::Response
    where
        R: Request<Response: Debug + Default>,
    {
        match self.client.try_call(version, request) {
            Ok(mut response) => {
                prepare(self, &mut response);
                self.record::<R>(step, version, &response);
                response
            }
            Err(error) => {
                self.record_loss(&format!("{step} v{version}"), &error);
                Default::default()
            }
        }
    }

    /// Records the reply to a request that was sent on another connection.
    pub fn record<R>(&mut self, step: &str, version: i16, response: &R::Response)
    where
        R: Request<Response: Debug>,
    {
        self.transcript.answered.insert((R::KEY, version));
        self.transcript.requests += 1;
        let mut pretty = format!("{response:#?}").replace(&self.prefix, "");
        for (made_up, alias) in &self.aliases {
            pretty = pretty.replace(made_up, alias);
        }
        for (path, value) in reply::flatten(&pretty) {
            if let Some(value) = reply::normalise(&path, value, self.address.port()) {
                self.note(&format!("{step} v{version} {path}"), value);
            }
        }
    }

    /// Sends a frame as it is, behind its length, and records the reply's bytes.
    pub fn ask_raw(&mut self, step: &str, frame: &[u8], shown_bytes: usize) {
        let framed = [&(frame.len() as u32).to_be_bytes(), frame].concat();
        match self
            .client
            .write_raw(&framed)
            .and_then(|()| self.client.read_frame())
        {
            Ok(reply) => {
                self.transcript.requests += 1;
                self.note(
                    step,
                    format!("{:?}", &reply[..shown_bytes.min(reply.len())]),
                );
            }
            Err(error) => self.record_loss(step, &error),
        }
    }

    fn record_loss(&mut self, step: &str, error: &io::Error) {
        assert_ne!(error.kind(), ErrorKind::WouldBlock, "no reply to {step}");
        self.transcript.requests += 1;
        self.note(step, "closed");
        self.client = self.connect();
    }

    pub fn note(&mut self, what: &str, value: impl ToString) {
        let key = format!("{}/{what}", self.scene);
        let earlier = self.transcript.facts.insert(key, value.to_string());
        assert_eq!(earlier, None, "two steps are called {what}");
    }
}
