//! Registration, sessions, controlled shutdown and unregistering.

use super::*;

#[test]
fn a_lone_brokers_restart_is_one_small_entry_that_takes_effect_at_once() {
    let mut cluster = Cluster::of(1);
    cluster.create("t", 1000, -1).unwrap();
    assert!(cluster.heartbeat(1, true));
    let request = cluster.registration_request(1, StartKind::Unclean);
    cluster.ask(Command::Register(request)).unwrap();

    assert_eq!(cluster.records.len(), 3);
    assert!(!cluster.is_fenced(1));
    let state = cluster.state();
    assert_eq!(state.leader, Some(NodeId(1)));
    assert_eq!((state.leader_epoch.0, state.partition_epoch), (1, 1));
    assert_eq!(cluster.controller.next_deadline_ms(&cluster.image), None);
    assert_eq!(cluster.controller.tick(&cluster.image, 1 << 40), []);
}

#[test]
fn a_registration_does_not_state_a_listeners_protocol() {
    let mut cluster = Cluster::of(1);
    let mut request = cluster.registration_request(1, StartKind::Clean);
    request.endpoints = vec![crate::config::Endpoint {
        name: "SASL_SSL".into(),
        host: "broker.example".into(),
        port: 9094,
    }];
    cluster.ask(Command::Register(request)).unwrap();
    let stored = &cluster.image.broker(NodeId(1)).unwrap().registration;
    assert_eq!(stored.listeners[0].security_protocol, -1);
}

#[test]
fn a_broker_is_fenced_until_it_has_applied_its_own_registration() {
    let mut cluster = Cluster::of(2);
    let before = cluster.image.version();
    let request = cluster.registration_request(3, StartKind::Wiped);
    cluster.ask(Command::Register(request)).unwrap();
    cluster.run(Command::Heartbeat {
        node: NodeId(3),
        broker_epoch: cluster.epoch(3),
        image_version: before,
        wants_shutdown: false,
    });
    assert!(cluster.is_fenced(3));
    cluster.heartbeat(3, false);
    assert!(!cluster.is_fenced(3));
}

#[test]
fn a_repeated_registration_changes_nothing_even_under_a_new_controller() {
    let mut cluster = Cluster::of(3);
    let request = cluster.registration_request(2, StartKind::Clean);
    cluster.start_as(request.clone());
    cluster.replace_controller();
    let (version, epoch) = (cluster.image.version(), cluster.epoch(2));
    let outcome = cluster.run(Command::Register(request));
    assert!(matches!(outcome, Outcome::Registered { broker_epoch } if broker_epoch == epoch));
    assert_eq!(cluster.image.version(), version);
}

#[test]
fn a_live_id_is_refused_to_another_directory_but_not_to_its_own() {
    let mut cluster = Cluster::of(3);
    let (other_directory, old_epoch) = (
        cluster.registration_request(2, StartKind::Wiped),
        cluster.epoch(2),
    );
    cluster.replace_controller();
    let refused = cluster.ask(Command::Register(other_directory.clone()));
    assert_eq!(refused, Err(ErrorCode::DuplicateBrokerRegistration));

    cluster.start(2, StartKind::Unclean);
    let late = cluster.ask(Command::Heartbeat {
        node: NodeId(2),
        broker_epoch: old_epoch,
        image_version: cluster.image.version(),
        wants_shutdown: true,
    });
    assert_eq!(late, Err(ErrorCode::StaleBrokerEpoch));

    cluster.expire_sessions(&[2]);
    cluster.start_as(other_directory);
}

#[test]
fn a_node_of_another_cluster_is_refused() {
    let mut cluster = Cluster::of(2);
    let mut request = cluster.registration_request(3, StartKind::Wiped);
    request.cluster_id = Some("another".into());
    let refused = cluster.ask(Command::Register(request.clone()));
    assert_eq!(refused, Err(ErrorCode::InconsistentClusterId));
    request.cluster_id = Some(cluster.image.cluster_id().into());
    cluster.start_as(request);
}

#[test]
fn a_silent_broker_is_fenced_when_its_session_ends_and_no_sooner() {
    let mut cluster = Cluster::of(3);
    cluster.running.remove(&1);
    cluster.pass(SESSION_MS - HEARTBEAT_MS);
    assert!(!cluster.is_fenced(1));
    cluster.pass(HEARTBEAT_MS);
    assert_eq!([1, 2].map(|id| cluster.is_fenced(id)), [true, false]);
    cluster.resume(1);
    assert!(!cluster.is_fenced(1));
}

#[test]
fn a_new_controller_gives_a_whole_session_and_half_of_one_to_its_predecessor() {
    let mut cluster = Cluster::of(3);
    cluster.running.clear();
    cluster.now_ms += 60_000;
    cluster.replace_controller();
    cluster.controller.suspect(NodeId(1), cluster.now_ms);
    cluster.pass(SESSION_MS / 2);
    assert_eq!([1, 2].map(|id| cluster.is_fenced(id)), [true, false]);
    cluster.pass(SESSION_MS / 2);
    assert!(cluster.is_fenced(2));
}

#[test]
fn a_pause_of_the_controller_expires_no_session() {
    let mut cluster = Cluster::of(3);
    cluster.running.remove(&3);
    cluster.now_ms += 60_000;
    cluster.pass(HEARTBEAT_MS);
    assert_eq!([1, 2, 3].map(|id| cluster.is_fenced(id)), [false; 3]);
    cluster.pass(SESSION_MS);
    assert!(cluster.is_fenced(3));
}

#[test]
fn a_broker_may_stop_once_all_know_that_it_leads_nothing() {
    let mut cluster = Cluster::with_partition();
    assert!(!cluster.heartbeat(1, true));
    assert_eq!(cluster.leader(), Some(2));
    cluster.assert_isr_and_elrs(&[2, 3], &[], &[]);
    cluster.heartbeat(2, false);
    assert!(!cluster.heartbeat(1, true) && !cluster.is_fenced(1));
    cluster.heartbeat(3, false);
    assert!(cluster.heartbeat(1, true) && cluster.is_fenced(1));

    // A heartbeat from before the shutdown arrives late.
    cluster.heartbeat(1, false);
    assert!(cluster.is_fenced(1));
}

#[test]
fn progress_is_that_of_the_slowest_active_broker() {
    let mut cluster = Cluster::of(3);
    cluster.expire_sessions(&[3]);
    cluster.create("t", 1, 1).unwrap();
    let version = cluster.image.version();
    for (node, is_everywhere) in [(1, false), (2, true)] {
        cluster.heartbeat(node, false);
        let Outcome::Applied(applied) = cluster.run(Command::AskProgress) else {
            panic!("no progress");
        };
        assert_eq!(applied == version, is_everywhere);
    }
}

#[test]
fn only_a_stopped_broker_is_unregistered_and_then_nothing_waits_for_it() {
    let mut cluster = Cluster::with_partition();
    let unregister = |node| Command::Unregister(NodeId(node));
    assert_eq!(cluster.ask(unregister(1)), Err(ErrorCode::InvalidRequest));
    let unknown = cluster.ask(unregister(9));
    assert_eq!(unknown, Err(ErrorCode::BrokerIdNotRegistered));

    cluster.expire_sessions(&[1, 2, 3]);
    cluster.ask(unregister(1)).unwrap();
    assert!(cluster.image.broker(NodeId(1)).is_none());
    cluster.assert_isr_and_elrs(&[], &[2, 3], &[]);
}
