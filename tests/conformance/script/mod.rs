//! The script: scenes of raw requests, whose replies are kept as facts that two brokers can agree on.
//!
//! A scene asserts nothing itself. To cover a new API, add a scene or steps to one, at every version.

mod access;
mod batches;
mod cluster;
mod commits;
mod committed;
mod configs;
mod consumer_groups;
mod features;
mod fetch;
mod groups;
mod offsets;
mod placement;
mod produce;
mod quotas;
mod reply;
mod run;
mod share_groups;
mod share_sessions;
mod topics;
mod transactional_ids;
mod transactional_offsets;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};

use kafka_protocol::messages::MetadataRequest;
use kafka_protocol::protocol::Message;

use crate::support::{Broker, Client, wait_until};
use run::Run;

/// A fixed time in the past, so that both brokers are sent the same bytes.
const THEN_MS: i64 = 1_700_000_000_000;

type Scene = (&'static str, fn(&mut Run));

const SCENES: &[&[Scene]] = &[
    cluster::SCENES,
    topics::SCENES,
    placement::SCENES,
    produce::SCENES,
    batches::SCENES,
    fetch::SCENES,
    offsets::SCENES,
    configs::SCENES,
    features::SCENES,
    quotas::SCENES,
    groups::SCENES,
    commits::SCENES,
    consumer_groups::SCENES,
    share_sessions::SCENES,
    share_groups::SCENES,
    transactional_offsets::SCENES,
    transactional_ids::SCENES,
    committed::SCENES,
    access::SCENES,
];

/// What one broker made of the script.
#[derive(Default)]
pub struct Transcript {
    /// Values by `scene/step vN field`.
    pub facts: BTreeMap<String, String>,
    /// The API keys and versions that got a reply.
    pub answered: BTreeSet<(i16, i16)>,
    /// The scenes that could not go on after some reply.
    pub stopped: Vec<&'static str>,
    pub requests: usize,
}

/// Hayase, with the settings that the script expects of a broker.
pub fn start_broker() -> Broker {
    Broker::start_with(&[
        ("node.id", "1"),
        ("group.initial.rebalance.delay.ms", "0"),
        ("group.consumer.assignment.interval.ms", "0"),
        ("group.share.assignment.interval.ms", "0"),
        ("share.coordinator.state.topic.num.partitions", "1"),
        (
            "authorizer.class.name",
            "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        ),
        ("super.users", "User:ANONYMOUS"),
    ])
}

pub fn run(address: SocketAddr) -> Transcript {
    // A Kafka that has just started answers before it knows that it is a broker.
    let mut client = Client::connect(address);
    wait_until("the broker to list itself", || {
        let reply = client.call(12, &MetadataRequest::default());
        !reply.brokers.is_empty()
    });
    let mut transcript = Transcript::default();
    for &(name, scene) in SCENES.iter().copied().flatten() {
        let mut run = Run::new(address, name, &mut transcript);
        let finished = catch_unwind(AssertUnwindSafe(|| scene(&mut run))).is_ok();
        run.delete_topics();
        if !finished {
            transcript.stopped.push(name);
        }
    }
    transcript
}

fn versions<M: Message>() -> RangeInclusive<i16> {
    M::VERSIONS.min..=M::VERSIONS.max
}

fn oldest_and_newest<M: Message>() -> [i16; 2] {
    [M::VERSIONS.min, M::VERSIONS.max]
}
