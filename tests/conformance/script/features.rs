//! UpdateFeatures and the changes of voters. Nothing is changed, since Kafka may be shared.

use kafka_protocol::messages::add_raft_voter_request::Listener;
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::*;

use super::run::UNKNOWN_ID;
use super::{Run, Scene, versions};
use crate::support::{message, text};

pub const SCENES: &[Scene] = &[("features", features), ("voters", voters)];

const UPGRADE: i8 = 1;
const DOWNGRADE: i8 = 2;

fn features(run: &mut Run) {
    let request = |updates: &[(&str, i16, i8)]| {
        let updates = updates.iter().map(|&(name, level, kind)| {
            message!(FeatureUpdateKey; feature: text(name), max_version_level: level, upgrade_type: kind)
        });
        message!(UpdateFeaturesRequest; feature_updates: updates.collect())
    };
    let (same, too_high) = (
        ("group.version", 1, UPGRADE),
        ("transaction.version", 9, UPGRADE),
    );
    for version in versions::<UpdateFeaturesRequest>() {
        run.ask("the same level", version, &request(&[same]));
        run.ask("one bad of two", version, &request(&[same, too_high]));
    }
    for (step, update) in [
        ("downgrade", ("transaction.version", 1, DOWNGRADE)),
        (
            "downgrade as an upgrade",
            ("transaction.version", 1, UPGRADE),
        ),
        ("switch off", ("group.version", 0, DOWNGRADE)),
        ("negative", ("group.version", -1, DOWNGRADE)),
        ("unknown feature", ("no.such.version", 1, UPGRADE)),
        ("unknown feature off", ("no.such.version", 0, DOWNGRADE)),
        ("unknown type", ("group.version", 1, 9)),
        ("the current metadata", ("metadata.version", 33, UPGRADE)),
        ("the first metadata", ("metadata.version", 7, DOWNGRADE)),
    ] {
        run.ask(step, 2, &request(&[update]).with_validate_only(true));
    }
    run.ask("nothing", 2, &request(&[]));
}

fn voters(run: &mut Run) {
    let own = run.client.call(12, &MetadataRequest::default()).cluster_id;
    let listener = message!(Listener; name: text("CONTROLLER"), host: text("127.0.0.1"), port: 1);
    for (step, cluster_id, voter_id) in [
        ("a static quorum", own.clone(), 2),
        ("no node id", own, -1),
        ("another cluster", Some(text("other")), 2),
    ] {
        for version in versions::<AddRaftVoterRequest>() {
            let request = message!(AddRaftVoterRequest; cluster_id: cluster_id.clone(), timeout_ms: 60_000,
                voter_id: voter_id, voter_directory_id: UNKNOWN_ID, listeners: vec![listener.clone()]);
            run.ask(&format!("add, {step}"), version, &request);
        }
        let request = message!(RemoveRaftVoterRequest;
            cluster_id: cluster_id, voter_id: voter_id, voter_directory_id: UNKNOWN_ID);
        run.ask(&format!("remove, {step}"), 0, &request);
    }
}
