//! Drained brokers.

use super::*;
use crate::config::DRAINED_BROKERS;

impl Cluster {
    pub(super) fn drain(&mut self, ids: &str) {
        self.set(Resource::Cluster, DRAINED_BROKERS, ids);
    }
}

#[test]
fn a_drain_holds_against_restarts_and_preferred_elections_until_it_is_undone() {
    let mut cluster = Cluster::with_partition();
    cluster.drain("1");
    assert_eq!(cluster.leader(), Some(2));
    cluster.assert_isr_and_elrs(&[1, 2, 3], &[], &[]);

    cluster.start(1, StartKind::Clean);
    cluster.propose(&[1, 2, 3]).unwrap();
    cluster.replace_controller();
    let refused = Err(ErrorCode::PreferredLeaderNotAvailable);
    assert_eq!(cluster.elect(Election::Preferred), refused);
    cluster.pass(10_000);
    assert_eq!(cluster.leader(), Some(2));
    cluster.expire_sessions(&[2]);
    assert_eq!(cluster.leader(), Some(3));

    cluster.drain("");
    cluster.pass(5_000);
    assert_eq!(cluster.leader(), Some(1));
}

#[test]
fn a_drained_broker_leads_for_as_long_as_no_other_replica_can() {
    let mut cluster = Cluster::with_partition();
    cluster.drain("1");
    cluster.expire_sessions(&[2, 3]);
    assert_eq!(cluster.leader(), Some(1));
    cluster.expire_sessions(&[1]);
    cluster.resume(1);
    assert_eq!(cluster.leader(), Some(1));

    cluster.resume(3);
    cluster.pass(2_000);
    assert_eq!(cluster.leader(), Some(1));
    cluster.propose(&[1, 3]).unwrap();
    cluster.pass(1_000);
    assert_eq!(cluster.leader(), Some(3));

    cluster.drain("1,2,3");
    cluster.pass(10_000);
    assert_eq!(cluster.leader(), Some(3));
}

#[test]
fn new_partitions_avoid_a_drained_broker() {
    let mut cluster = Cluster::of(3);
    cluster.drain("1");
    cluster.assign(&[1, 2, 3]);
    assert_eq!(cluster.leader(), Some(2));
    for (name, factor) in [("one", 1), ("two", 2), ("three", 3)] {
        cluster.create(name, 6, factor).unwrap();
        for state in &cluster.image.topic(name).unwrap().partitions {
            assert_ne!(state.leader, Some(NodeId(1)));
            assert_eq!(state.isr.contains(&NodeId(1)), factor == 3);
        }
    }
    cluster.drain("1,2,3");
    cluster.create("all", 1, 3).unwrap();
    let state = &cluster.image.topic("all").unwrap().partitions[0];
    assert!(state.leader.is_some());
}

#[test]
fn unregistering_a_broker_ends_its_drain() {
    let mut cluster = Cluster::of(3);
    cluster.drain("3,2,3");
    cluster.expire_sessions(&[3]);
    cluster.ask(Command::Unregister(NodeId(3))).unwrap();
    assert_eq!(cluster.image.local().drained_brokers, nodes(&[2]));
}
