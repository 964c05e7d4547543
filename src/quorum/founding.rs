//! Founds a cluster from the copies of Kafka's metadata that its voters have imported.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use openraft::BasicNode;
use tracing::info;

use super::import::Import;
use super::member::LocalMember;
use super::state::QuorumState;
use super::types::RaftId;
use super::wire::NodeStatus;

impl QuorumState {
    /// Call when every voter has answered, and none has metadata of ours. Returns what the node must
    /// wait for next.
    pub async fn found_from_import(&self, member: &LocalMember, nodes: &[&NodeStatus]) -> String {
        let imports = nodes
            .iter()
            .filter_map(|node| Some((node.id, node.import.as_ref()?)));
        let copies = imports
            .clone()
            .filter_map(|(id, it)| Some((it.position?, Reverse(id))));
        let Some((position, Reverse(founder))) = copies.clone().max() else {
            return "a controller on which `hayase migrate from-kafka` has been run".into();
        };
        let Some(import) = self.import.as_ref().filter(|_| founder == self.id) else {
            return format!(
                "node {}, whose copy of Kafka's metadata is the latest",
                founder.node
            );
        };
        if let Some((id, other)) = imports
            .clone()
            .find(|(_, it)| it.cluster_id != import.cluster_id)
        {
            let (node, other) = (id.node, &other.cluster_id);
            return format!("the voters to agree on their cluster; node {node} is from {other}");
        }
        let listed = self
            .config
            .controller_quorum_voters
            .iter()
            .map(|voter| voter.id.0);
        let mut voters = BTreeMap::new();
        for node in listed.chain(import.voters().iter().map(|(node, _)| *node)) {
            let Some(status) = nodes.iter().find(|it| it.id.node.0 == node) else {
                return format!("node {node}, which was a voter in Kafka");
            };
            voters.insert(status.id, BasicNode::new(self.address_for_founding(status)));
        }
        // Every committed record is on a majority, so the best of any majority has them all.
        if 2 * copies.filter(|(_, id)| voters.contains_key(&id.0)).count() <= voters.len() {
            return "a majority of the voters to have been taken over from Kafka".into();
        }
        if let Err(error) = found(member, import, voters).await {
            return format!("the cluster's founding ({error})");
        }
        let (epoch, end) = (position.epoch, position.end_offset);
        info!("founded the cluster from Kafka's metadata up to offset {end}, in epoch {epoch}");
        "the first election".into()
    }

    pub fn address_for_founding(&self, voter: &NodeStatus) -> String {
        let own = voter.founder.as_ref().map(|(address, _)| address.clone());
        own.or(self.peers.address_of(voter.id)).unwrap_or_default()
    }
}

async fn found(
    member: &LocalMember,
    import: &Import,
    voters: BTreeMap<RaftId, BasicNode>,
) -> io::Result<()> {
    let (vote, snapshot) = import.to_snapshot(voters)?;
    // openraft stores the vote first. After a crash between the two, no node would be empty enough
    // to found the cluster, and none would have its metadata.
    member
        .store
        .write_first_snapshot(vote, snapshot.clone())
        .await?;
    let installed = member.raft.install_full_snapshot(vote, snapshot).await;
    installed.map_err(io::Error::other)?;
    member
        .raft
        .trigger()
        .elect(false)
        .await
        .map_err(io::Error::other)
}
