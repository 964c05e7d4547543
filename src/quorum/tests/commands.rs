//! The control thread: restarts, snapshots, a full disk and a failing one.

use std::sync::Arc;

use futures_lite::future::block_on;
use tempfile::TempDir;

use super::{Faults, topic_names};
use crate::config::{BrokerConfig, Edit};
use crate::metadata::{ClusterImage, Command, ConfigChange, NewTopic, Outcome, Resource, TopicRef};
use crate::protocol::{LeaderEpoch, NodeId};
use crate::quorum::journal::Journal;
use crate::quorum::{Control, ControlError, ControlOptions};
use crate::storage::DataDir;

struct Node {
    data: DataDir,
    _dir: TempDir,
}

impl Node {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        Self {
            data: DataDir::open(dir.path(), NodeId(1)).unwrap(),
            _dir: dir,
        }
    }

    fn start(&self) -> Control {
        Control::start(Arc::default(), &self.data, ControlOptions::default()).unwrap()
    }

    fn faults(&self) -> Faults {
        Faults::of(&self.data.metadata_path())
    }

    fn frames(&self) -> usize {
        let mut frames = 0;
        let count = |_| {
            frames += 1;
            Ok(())
        };
        Journal::open(&self.data.metadata_path(), count).unwrap();
        frames
    }
}

fn image(control: &Control) -> Arc<ClusterImage> {
    control.images().borrow().clone()
}

fn create(control: &Control, name: &str, partitions: i32) -> Result<(), ControlError> {
    let topic = NewTopic {
        partitions,
        ..NewTopic::with_defaults(name, &BrokerConfig::default())
    };
    let command = Command::CreateTopics {
        topics: vec![topic],
        validate_only: false,
    };
    let (_, version) = block_on(control.submit(command))?;
    assert_eq!(image(control).version(), version);
    Ok(())
}

fn producer_ids(control: &Control) -> Result<i64, ControlError> {
    match block_on(control.submit(Command::AllocateProducerIds))?.0 {
        Outcome::ProducerIds(block) => Ok(block.start),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_restart_keeps_everything_and_raises_the_epochs() {
    let node = Node::new();
    let control = node.start();
    create(&control, "words", 2).unwrap();
    assert_eq!(producer_ids(&control).unwrap(), 0);
    let (before, epoch) = (image(&control), control.broker_epoch());
    control.stop();
    assert!(matches!(producer_ids(&control), Err(ControlError::Stopped)));

    let control = node.start();
    let after = image(&control);
    assert_eq!(after.cluster_id(), before.cluster_id());
    assert_eq!(
        after.topic("words").unwrap().id,
        before.topic("words").unwrap().id
    );
    assert_eq!(
        after.topic("words").unwrap().partitions[1].leader_epoch,
        LeaderEpoch(1)
    );
    assert!(control.broker_epoch() > epoch);
    assert_eq!(producer_ids(&control).unwrap(), 1000);
}

#[test]
fn snapshots_keep_the_file_short() {
    let node = Node::new();
    let control = node.start();
    create(&control, "gone", 1).unwrap();
    create(&control, "words", 3).unwrap();
    let gone = image(&control).topic("gone").unwrap().id;
    block_on(control.submit(Command::DeleteTopics(vec![TopicRef::Id(gone)]))).unwrap();
    for block in 0..600 {
        assert_eq!(producer_ids(&control).unwrap(), block * 1000);
    }
    drop(control);
    assert!(node.frames() < 300, "{} frames", node.frames());

    let control = node.start();
    assert_eq!(topic_names(&image(&control)), ["words"]);
    assert!(image(&control).was_deleted(gone));
    assert_eq!(producer_ids(&control).unwrap(), 600_000);
}

#[test]
fn a_full_disk_refuses_what_can_wait_and_still_restarts() {
    let node = Node::new();
    let control = node.start();
    create(&control, "old", 1).unwrap();
    node.faults().set_full(true);
    assert!(matches!(
        create(&control, "new", 2000),
        Err(ControlError::NotWritten(_))
    ));
    block_on(control.submit(Command::DeleteTopics(vec![TopicRef::Name("old".into())]))).unwrap();

    // These run past the point where a snapshot is due, for which there is no room either.
    for _ in 0..520 {
        producer_ids(&control).unwrap();
    }
    let change = |n: i32| ConfigChange {
        resource: Resource::Cluster,
        replace: true,
        edits: vec![("log.retention.ms".into(), Edit::Set(n.to_string()))],
    };
    let changes = (0..50).map(change).collect();
    let bulky = Command::AlterConfigs {
        changes,
        validate_only: false,
    };
    while block_on(control.submit(bulky.clone())).is_ok() {}
    let blocks = (520..).find(|_| producer_ids(&control).is_err()).unwrap();
    drop(control);
    for _ in 0..10 {
        node.start();
    }

    let control = node.start();
    assert!(matches!(
        producer_ids(&control),
        Err(ControlError::NotWritten(_))
    ));
    node.faults().set_full(false);
    assert_eq!(producer_ids(&control).unwrap(), blocks * 1000);
    create(&control, "new", 2000).unwrap();
    assert_eq!(topic_names(&image(&control)), ["new"]);
}

#[test]
fn a_failed_fsync_is_not_acknowledged_and_the_next_command_recovers() {
    let node = Node::new();
    let control = node.start();
    node.faults().fail_next_sync();
    assert!(matches!(
        create(&control, "doubtful", 1),
        Err(ControlError::Unknown(_))
    ));

    create(&control, "next", 1).unwrap();
    let names = topic_names(&image(&control));
    assert_eq!(
        names,
        ["doubtful", "next"],
        "the bytes had reached the file"
    );
    drop(control);
    assert_eq!(topic_names(&image(&node.start())), names);
}

#[test]
fn the_metadata_of_another_directory_is_refused() {
    let (one, other) = (Node::new(), Node::new());
    one.start();
    std::fs::copy(one.data.metadata_path(), other.data.metadata_path()).unwrap();
    let started = Control::start(Arc::default(), &other.data, ControlOptions::default());
    let error = started.err().unwrap();
    assert!(
        error.to_string().contains("another data directory"),
        "{error}"
    );
}
