//! The store under openraft: its own test suite, and a group of three in one process.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{AnyError, BasicNode, Config, RaftNetworkFactory, RaftNetworkV2, StorageError};
use tempfile::TempDir;

use super::{add_topic, empty_image, topic_names};
use crate::config::BrokerConfig;
use crate::quorum::member::raft_config;
use crate::quorum::store::{RaftStore, Snapshot};
use crate::quorum::types::{MetadataBatch, RaftId, RaftTypes, Vote};

type Raft = openraft::Raft<RaftTypes, RaftStore>;

const DEADLINE: Duration = Duration::from_secs(60);

struct FreshStore;

impl StoreBuilder<RaftTypes, RaftStore, RaftStore, TempDir> for FreshStore {
    async fn build(&self) -> Result<(TempDir, RaftStore, RaftStore), StorageError<RaftTypes>> {
        let dir = TempDir::new().unwrap();
        let store = RaftStore::open(&dir.path().join("metadata"), empty_image()).unwrap();
        Ok((dir, store.clone(), store))
    }
}

#[tokio::test]
async fn the_store_passes_openrafts_suite() {
    Suite::test_all(FreshStore).await.unwrap();
}

/// The running members, which reach each other by calls.
#[derive(Clone, Default)]
struct Group(Arc<Mutex<BTreeMap<RaftId, (Raft, RaftStore)>>>);

struct Link(Group, RaftId);

impl Group {
    async fn start(&self, number: u64, dir: &Path, config: &Config) -> Raft {
        let store = RaftStore::open(&dir.join(number.to_string()), empty_image()).unwrap();
        let (id, config) = (RaftId::from(number), Arc::new(config.clone()));
        let raft = Raft::new(id, config, self.clone(), store.clone(), store.clone())
            .await
            .unwrap();
        self.0.lock().unwrap().insert(id, (raft.clone(), store));
        raft
    }

    async fn stop(&self, number: u64) {
        let (raft, store) = self.0.lock().unwrap().remove(&number.into()).unwrap();
        raft.shutdown().await.unwrap();
        store.close().await;
    }

    fn topics(&self, number: u64) -> Vec<String> {
        topic_names(&self.0.lock().unwrap()[&number.into()].1.image())
    }
}

impl Link {
    fn peer(&self) -> Result<Raft, Unreachable<RaftTypes>> {
        let members = self.0.0.lock().unwrap();
        let raft = members.get(&self.1).map(|(raft, _)| raft.clone());
        raft.ok_or_else(|| unreachable(AnyError::error("stopped")))
    }
}

fn unreachable(error: impl std::error::Error + 'static) -> Unreachable<RaftTypes> {
    Unreachable::new(&error)
}

impl RaftNetworkFactory<RaftTypes> for Group {
    type Network = Link;

    async fn new_client(&mut self, target: RaftId, _: &BasicNode) -> Link {
        Link(self.clone(), target)
    }
}

impl RaftNetworkV2<RaftTypes> for Link {
    type SnapshotData = MetadataBatch;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<RaftTypes>,
        _: RPCOption,
    ) -> Result<AppendResult<RaftTypes>, RPCError<RaftTypes>> {
        Ok(self
            .peer()?
            .append_entries(request)
            .await
            .map_err(unreachable)?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<RaftTypes>,
        _: RPCOption,
    ) -> Result<VoteResponse<RaftTypes>, RPCError<RaftTypes>> {
        Ok(self.peer()?.vote(request).await.map_err(unreachable)?)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        _: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<RaftTypes>, StreamingError<RaftTypes>> {
        Ok(self
            .peer()?
            .install_full_snapshot(vote, snapshot)
            .await
            .map_err(unreachable)?)
    }
}

/// Calls elections until `raft` has won one.
async fn elect(raft: &Raft) {
    while !raft.is_leader() {
        raft.trigger().elect(false).await.unwrap();
        let _ = raft
            .wait(Some(Duration::from_secs(1)))
            .metrics(|m| m.state.is_leader(), "")
            .await;
    }
}

/// Adds a topic and returns its entry's index, or nothing if `raft` does not lead.
async fn write(raft: &Raft, name: &str) -> Option<u64> {
    loop {
        if let Ok(written) = raft.client_write(add_topic(name)).await {
            return Some(written.log_id.index());
        }
        let leads = raft.with_raft_state(|state| state.server_state.is_leader());
        if !leads.await.unwrap() {
            return None;
        }
        // A leader takes writes only while it has recently heard from a majority.
        raft.trigger().heartbeat().await.unwrap();
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// A leader gets `second` acknowledged by its two followers and crashes before its own copy is on
/// disk. It comes back, and `third` is written. Returns the topics that it then has.
async fn restart_a_leader_that_lost_its_last_entry(config: Config) -> Vec<String> {
    let (dir, group) = (TempDir::new().unwrap(), Group::default());
    let leader = group.start(1, dir.path(), &config).await;
    let followers = [
        group.start(2, dir.path(), &config).await,
        group.start(3, dir.path(), &config).await,
    ];
    let members: BTreeMap<RaftId, _> = (1..=3).map(|n| (n.into(), BasicNode::default())).collect();
    leader.initialize(members).await.unwrap();
    elect(&leader).await;
    write(&leader, "first").await.unwrap();

    // This waits for the leader's own write, which the followers' may have overtaken.
    let journal = dir.path().join("1");
    let store = group.0.lock().unwrap()[&1.into()].1.clone();
    store.flush().await.unwrap();
    let without_second = std::fs::read(&journal).unwrap();
    let second = write(&leader, "second").await.unwrap();
    for follower in &followers {
        follower
            .wait(None)
            .applied_index_at_least(Some(second), "")
            .await
            .unwrap();
    }
    group.stop(1).await;
    std::fs::write(&journal, without_second).unwrap();

    let restarted = group.start(1, dir.path(), &config).await;
    let third = match write(&restarted, "third").await {
        Some(index) => index,
        None => {
            elect(&followers[0]).await;
            write(&followers[0], "third").await.unwrap()
        }
    };
    restarted
        .wait(None)
        .applied_index_at_least(Some(third), "")
        .await
        .unwrap();
    group.topics(1)
}

#[tokio::test]
async fn a_restarted_leader_does_not_write_over_an_acknowledged_entry() {
    // The heartbeat interval is also the time-out of a call, and test machines are busy.
    let ours = Config {
        heartbeat_interval: 1000,
        election_timeout_min: 1500,
        election_timeout_max: 1600,
        ..raft_config(&BrokerConfig::default())
    };
    let run = tokio::time::timeout(DEADLINE, restart_a_leader_that_lost_its_last_entry(ours));
    assert_eq!(run.await.unwrap(), ["first", "second", "third"]);
}
