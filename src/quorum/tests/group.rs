//! Several control threads in one process, which meet over loopback.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use super::{Faults, topic_names};
use crate::config::{self, Sources};
use crate::metadata::{ClusterImage, Command, NewTopic, Outcome};
use crate::protocol::{ErrorCode, NodeId};
use crate::quorum::state::QuorumState;
use crate::quorum::{Control, ControlError, ControlOptions};
use crate::storage::DataDir;

/// However busy the machine is, the leader changes only by a transfer.
const NO_ELECTIONS: (&str, &str) = ("controller.quorum.fetch.timeout.ms", "140000");
const NO_FENCING: (&str, &str) = ("broker.session.timeout.ms", "600000");

#[track_caller]
fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(began.elapsed().as_secs() < 60, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// A port that is bound but not listening stays ours while its node is down.
fn bind(address: SocketAddr) -> Socket {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&address.into()).unwrap();
    socket
}

struct Node {
    control: Option<Control>,
    data: DataDir,
    address: SocketAddr,
    _held: (Socket, TempDir),
}

struct Group {
    /// Node `n` is at `n - 1`.
    nodes: Vec<Node>,
    voters: Vec<usize>,
    settings: &'static [(&'static str, &'static str)],
}

impl Group {
    /// Starts nodes 1 to 3 as voters. Node 4 is there to be started.
    fn start(settings: &'static [(&'static str, &'static str)]) -> Self {
        let node = |id| {
            let (port, dir) = (
                bind((Ipv4Addr::LOCALHOST, 0).into()),
                TempDir::new().unwrap(),
            );
            Node {
                control: None,
                data: DataDir::open(dir.path(), NodeId(id)).unwrap(),
                address: port.local_addr().unwrap().as_socket().unwrap(),
                _held: (port, dir),
            }
        };
        let mut group = Self {
            nodes: (1..=4).map(node).collect(),
            voters: vec![1, 2, 3],
            settings,
        };
        group.start_nodes(&[1, 2, 3]);
        group
    }

    fn start_nodes(&mut self, ids: &[usize]) {
        let entry = |&id: &usize| format!("{id}@{}", self.nodes[id - 1].address);
        let voters: Vec<_> = self.voters.iter().map(entry).collect();
        let start = |id: usize| {
            let (node_id, voters) = (id.to_string(), voters.join(","));
            let own = [
                ("node.id", &*node_id),
                ("controller.quorum.voters", &*voters),
            ];
            let flags = own.iter().chain(self.settings);
            let sources = Sources {
                flags: flags
                    .map(|&(key, value)| (key.into(), value.into()))
                    .collect(),
                ..Sources::default()
            };
            let config = Arc::new(config::load(sources).unwrap().0);
            let node = &self.nodes[id - 1];
            let socket = bind(node.address);
            socket.listen(128).unwrap();
            let start = ControlOptions {
                endpoints: config.listeners.clone(),
                listener: Some(TcpListener::from(socket)),
                ..ControlOptions::default()
            };
            let control = Control::start(config, &node.data, start).unwrap();
            control.note_applied(control.images().borrow().clone());
            control
        };
        let started: Vec<_> = std::thread::scope(|scope| {
            let start = &start;
            let threads: Vec<_> = ids
                .iter()
                .map(|&id| scope.spawn(move || start(id)))
                .collect();
            threads.into_iter().map(|t| t.join().unwrap()).collect()
        });
        for (&id, control) in ids.iter().zip(started) {
            self.nodes[id - 1].control = Some(control);
        }
        for &id in ids {
            self.wait_until_fenced(id, id, false);
        }
    }

    fn stop(&mut self, id: usize) {
        self.nodes[id - 1].control = None;
    }

    fn control(&self, id: usize) -> &Control {
        self.nodes[id - 1].control.as_ref().unwrap()
    }

    fn quorum(&self, id: usize) -> &QuorumState {
        &self.control(id).lifecycle.quorum
    }

    fn image(&self, id: usize) -> Arc<ClusterImage> {
        self.quorum(id).image()
    }

    fn faults(&self, id: usize) -> Faults {
        Faults::of(&self.nodes[id - 1].data.metadata_path())
    }

    fn cut_off(&self, id: usize, is_cut_off: bool) {
        self.quorum(id).peers.is_cut_off.store(is_cut_off, Relaxed);
    }

    /// The controller, and then the other two of the first three nodes.
    fn roles(&self) -> [usize; 3] {
        let leads = |id: &usize| self.quorum(*id).leader_lease().is_ok();
        let leader = wait_for("a controller", || (1..=3).find(leads));
        [leader, leader % 3 + 1, (leader + 1) % 3 + 1]
    }

    /// Meanwhile reports progress, as the watchdog would, for every node but a stalled `id`.
    fn wait_until_fenced(&self, asked: usize, id: usize, is_fenced: bool) {
        wait_until("a change of fencing", || {
            for (node, other) in self.nodes.iter().zip(1..) {
                if let Some(control) = node.control.as_ref().filter(|_| other != id || !is_fenced) {
                    control.note_progress(Duration::ZERO);
                }
            }
            self.image(asked).is_active(NodeId(id as i32)) != is_fenced
        });
    }

    fn try_create(&self, at: usize, name: &str, partitions: i32) -> Result<(), ControlError> {
        let running = self.nodes.iter().filter_map(|node| node.control.as_ref());
        running.for_each(|control| control.note_progress(Duration::ZERO));
        let topic = NewTopic {
            partitions,
            replication_factor: 1,
            ..NewTopic::with_defaults(name, &self.quorum(at).config)
        };
        let command = Command::CreateTopics {
            topics: vec![topic],
            validate_only: false,
        };
        match block_on(self.control(at).submit(command))?.0 {
            Outcome::Topics(results) => match &results[0] {
                Err(refusal) if refusal.code != ErrorCode::TopicAlreadyExists => {
                    Err(ControlError::NoController(refusal.message.clone()))
                }
                _ => Ok(()),
            },
            other => panic!("{other:?}"),
        }
    }

    /// On a busy machine any attempt may meet an election.
    fn create(&self, at: usize, name: &str, partitions: i32) {
        wait_for(name, || self.try_create(at, name, partitions).ok());
        assert!(self.image(at).topic(name).is_some());
    }

    fn wait_for_topics(&self, at: usize, names: &[&str]) {
        wait_until("the topics", || topic_names(&self.image(at)) == names);
    }

    fn wait_for_voters(&self, at: usize, voters: &[i32]) {
        wait_until("the voters", || {
            let members =
                block_on(self.control(at).describe()).map(|description| description.members);
            let now = members.iter().flatten().filter(|member| member.is_voter);
            now.map(|member| member.id.node.0)
                .eq(voters.iter().copied())
        });
    }
}

#[test]
fn any_node_takes_commands_and_a_restart_of_all_keeps_them() {
    let mut group = Group::start(&[]);
    group.start_nodes(&[4]);
    for (at, name) in (1..).zip(["a", "b", "c", "d"]) {
        group.create(at, name, 1);
    }
    group.wait_for_voters(4, &[1, 2, 3]);
    let cluster_id = group.image(1).cluster_id().to_owned();
    assert_eq!(cluster_id.len(), 22);

    (1..=4).for_each(|id| group.stop(id));
    group.start_nodes(&[2, 3, 4]);
    for at in 2..=4 {
        assert_eq!(group.image(at).cluster_id(), cluster_id);
        assert_eq!(topic_names(&group.image(at)), ["a", "b", "c", "d"]);
    }
}

#[test]
fn a_leader_that_is_cut_off_stops_acting_and_a_follower_raises_no_term() {
    let group = Group::start(&[]);
    let [old, second, third] = group.roles();
    group.cut_off(old, true);
    wait_until("the leader lease to expire", || {
        group.quorum(old).leader_lease().is_err()
    });
    let error = group.try_create(old, "never", 1).unwrap_err();
    assert!(error.was_not_attempted(), "{error}");
    group.create(second, "meanwhile", 1);
    group.wait_until_fenced(second, old, true);
    group.cut_off(old, false);
    group.wait_for_topics(old, &["meanwhile"]);
    group.wait_until_fenced(third, old, false);

    let [leader, follower, _] = group.roles();
    group.cut_off(follower, true);
    group.wait_until_fenced(leader, follower, true);
    let term = || {
        group
            .quorum(follower)
            .member()
            .unwrap()
            .metrics()
            .current_term
    };
    let before = term();
    // Failing takes as long as several elections would.
    group.try_create(follower, "never", 1).unwrap_err();
    assert_eq!(term(), before);
}

#[test]
fn a_write_that_loses_its_majority_has_an_unknown_outcome_and_blocks_the_next() {
    let group = Group::start(&[NO_ELECTIONS, NO_FENCING]);
    let [leader, second, third] = group.roles();
    let hold = |id| group.faults(id).hold_syncs();
    let held = [hold(second), hold(third)];
    let error = group.try_create(second, "doubtful", 1).unwrap_err();
    assert!(matches!(error, ControlError::Unknown(_)), "{error}");
    assert!(group.image(leader).topic("doubtful").is_none());
    let error = group.try_create(leader, "never", 1).unwrap_err();
    assert!(error.was_not_attempted(), "{error}");
    drop(held);
    group.wait_for_topics(third, &["doubtful"]);
}

#[test]
fn a_leader_whose_disk_hangs_goes_on_committing_through_its_followers() {
    let group = Group::start(&[NO_ELECTIONS, NO_FENCING]);
    let [leader, second, _] = group.roles();
    let (member, term) = wait_for("a leader lease", || {
        group.quorum(leader).leader_lease().ok()
    });
    let held = group.faults(leader).hold_syncs();
    let write = member
        .raft
        .write(super::add_topic("slow"))
        .with_leader(term);
    block_on(write.into_future()).unwrap();
    group.wait_for_topics(second, &["slow"]);
    drop(held);
}

#[test]
fn a_node_that_is_far_behind_gets_a_snapshot() {
    let mut group = Group::start(&[]);
    let [leader, behind, _] = group.roles();
    group.stop(behind);
    group.create(leader, "missed", 3);
    let purged = |id| group.quorum(id).member().unwrap().metrics().purged;
    let others: Vec<_> = (1..=3).filter(|id| *id != behind).collect();
    while others.iter().any(|&id| purged(id).is_none()) {
        let _ = block_on(group.control(leader).submit(Command::AllocateProducerIds));
        group.control(leader).note_progress(Duration::ZERO);
    }
    group.start_nodes(&[behind, 4]);
    for id in [behind, 4] {
        assert_eq!(topic_names(&group.image(id)), ["missed"]);
        assert!(
            group
                .quorum(id)
                .member()
                .unwrap()
                .metrics()
                .snapshot
                .is_some()
        );
    }
}

#[test]
fn a_node_with_a_full_disk_resigns_and_is_fenced_until_there_is_space() {
    let group = Group::start(&[NO_ELECTIONS]);
    let [full, second, third] = group.roles();
    group.faults(full).set_full(true);
    group.create(second, "large", 5000);
    assert_ne!(group.roles()[0], full);
    wait_until("the fence", || {
        (1..=3).for_each(|id| group.control(id).note_progress(Duration::ZERO));
        group.quorum(full).is_out_of_space.load(Relaxed)
            && !group.image(second).is_active(NodeId(full as i32))
    });
    group.create(third, "small", 1);
    assert!(group.image(full).topic("large").is_none());

    group.faults(full).set_full(false);
    group.wait_for_topics(full, &["large", "small"]);
    group.wait_until_fenced(second, full, false);
}

#[test]
fn a_follower_whose_fsync_fails_starts_again_from_its_file() {
    let group = Group::start(&[]);
    let [leader, failing, _] = group.roles();
    group.faults(failing).fail_next_sync();
    group.create(leader, "first", 1);
    group.create(failing, "second", 1);
    group.wait_for_topics(failing, &["first", "second"]);
}

#[test]
fn a_broker_without_progress_is_fenced_until_it_makes_some() {
    let group = Group::start(&[]);
    group.control(2).lifecycle.pretend_stall();
    group.wait_until_fenced(1, 2, true);
    group.wait_until_fenced(1, 2, false);
}

#[test]
fn a_voter_is_replaced_by_changing_the_list() {
    let mut group = Group::start(&[]);
    group.create(1, "kept", 1);
    group.stop(3);
    group.voters = vec![1, 2, 4];
    for id in [1, 2] {
        group.stop(id);
        group.start_nodes(&[id]);
    }
    group.wait_for_voters(1, &[1, 2, 3]);
    group.start_nodes(&[4]);
    group.wait_for_voters(1, &[1, 2, 4]);
    wait_until("node 2 to know", || {
        let members = group
            .quorum(2)
            .member()
            .unwrap()
            .metrics()
            .membership_config;
        members.voter_ids().all(|id| id.node != NodeId(3))
    });
    group.stop(1);
    group.create(4, "new", 1);
    group.wait_for_topics(2, &["kept", "new"]);
}

#[test]
fn a_controlled_shutdown_moves_the_leadership_and_fences_the_broker() {
    let group = Group::start(&[NO_ELECTIONS, NO_FENCING]);
    let [leaving, second, _] = group.roles();
    // In a broker the shards report each image.
    let report = |id| group.control(id).note_applied(group.image(id));
    // Each attempt is bounded in time, which a busy machine may exceed.
    wait_until("the fence and another controller", || {
        std::thread::scope(|scope| {
            let handing = scope.spawn(|| group.control(leaving).controlled_shutdown());
            wait_until("the controlled shutdown", || {
                (1..=3).for_each(report);
                handing.is_finished()
            });
        });
        let image = group.image(second);
        image.broker(NodeId(leaving as i32)).unwrap().is_fenced() && group.roles()[0] != leaving
    });
}
