//! Founds a cluster once all its voters have answered and none has metadata: an empty one, or one from
//! the copies of Kafka's metadata that they have imported.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, UdpSocket};
use std::sync::atomic::Ordering::Relaxed;

use openraft::BasicNode;
use tracing::info;

use super::import::Import;
use super::member::LocalMember;
use super::peers::STATUS_TIMEOUT;
use super::state::QuorumState;
use super::types::RaftId;
use super::wire::NodeStatus;

impl QuorumState {
    /// Initializes Raft once every listed voter is known to be empty. Only the voter with the
    /// lowest id does so, so that it happens once. Returns what the node must wait for next.
    pub async fn found(
        &self,
        member: &LocalMember,
        me: &NodeStatus,
        others: &[NodeStatus],
    ) -> String {
        if let Some(other) = others.iter().find(|other| other.listed != me.listed) {
            return format!(
                "the same controller.quorum.voters on every node: this one lists {:?}, and node {} \
                 lists {:?}",
                me.listed, other.id.node, other.listed
            );
        }
        if others.iter().any(|other| !other.reads_format_2) {
            return "all voters of a new cluster to run the same release".into();
        }
        let nodes = Vec::from_iter(others.iter().chain([me]));
        if nodes.iter().any(|node| node.import.is_some()) {
            return self.found_from_import(member, &nodes).await;
        }
        if self.config.has_dynamic_quorum()
            && let Some(awaited) = self.awaited_for_dynamic_founding(me, others).await
        {
            return awaited;
        }
        let is_first = match me.listed.first() {
            Some(&first) => first == self.id.node.0,
            None => others.iter().all(|other| other.id.node > self.id.node),
        };
        if !is_first {
            return "the voter with the lowest id to found the cluster".into();
        }
        let voter = |node: &NodeStatus| (node.id, BasicNode::new(self.address_for_founding(node)));
        let voters = BTreeMap::from_iter(nodes.into_iter().map(voter));
        match member.raft.initialize(voters).await {
            Ok(()) => "the first election".into(),
            Err(error) => format!("the cluster's founding ({error})"),
        }
    }

    /// Without a voter list, the bootstrap servers found the cluster, if all of them are controllers with
    /// the same list. Returns what stands in the way of that.
    async fn awaited_for_dynamic_founding(
        &self,
        me: &NodeStatus,
        others: &[NodeStatus],
    ) -> Option<String> {
        let servers = self.peers.bootstrap_servers();
        let agrees = |node: &NodeStatus| node.founder.as_ref().is_some_and(|it| it.1 == servers);
        if self.founding.has_predecessor.load(Relaxed) {
            return Some(
                "controller.quorum.bootstrap.servers to name the other nodes of the cluster that \
                 this address belongs to"
                    .into(),
            );
        }
        if !self.is_bootstrap_server().await
            || others.len() + 1 != servers.len()
            || !others.iter().chain([me]).all(agrees)
        {
            return Some(
                "the nodes at controller.quorum.bootstrap.servers to found the cluster, for which \
                 each must be a controller with that same list of their own addresses"
                    .into(),
            );
        }
        // A node of an earlier cluster would call within this time.
        (self.founding.started_at.elapsed() < 2 * self.election_timeout())
            .then(|| "word from any earlier cluster".into())
    }

    /// Behind one address of a load balancer, several nodes could each take themselves for the only
    /// bootstrap server. So all addresses of an entry must be this machine's.
    async fn is_bootstrap_server(&self) -> bool {
        for server in self.peers.bootstrap_servers() {
            let addresses = tokio::net::lookup_host(server).await.map(Vec::from_iter);
            if addresses.is_ok_and(|all| all.iter().all(|it| is_local(it.ip()))) {
                return true;
            }
        }
        false
    }

    /// Whether this node would found another cluster if it started on an empty disk while all other
    /// nodes are down. Nothing would tell it that its cluster exists.
    pub async fn would_found_alone(&self) -> bool {
        let [only] = &self.peers.bootstrap_servers()[..] else {
            return false;
        };
        let status = self.peers.fetch_status(only.clone(), STATUS_TIMEOUT).await;
        // A call to itself can time out too.
        let is_another_node = status.is_ok_and(|it| it.process_id != self.process_id);
        !is_another_node && self.is_bootstrap_server().await
    }

    async fn found_from_import(&self, member: &LocalMember, nodes: &[&NodeStatus]) -> String {
        let imports = nodes
            .iter()
            .filter_map(|node| Some((node.id, node.import.as_ref()?)));
        let copies = imports
            .clone()
            .filter_map(|(id, it)| Some((it.position?, Reverse(id))));
        let Some((position, Reverse(founder))) = copies.clone().max() else {
            return "a controller on which `hayase migrate from-kafka` has been run".into();
        };
        let Some(import) = self.founding.import.as_ref().filter(|_| founder == self.id) else {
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
        if let Err(error) = install_import(member, import, voters).await {
            return format!("the cluster's founding ({error})");
        }
        let (epoch, end) = (position.epoch, position.end_offset);
        info!("founded the cluster from Kafka's metadata up to offset {end}, in epoch {epoch}");
        "the first election".into()
    }

    fn address_for_founding(&self, voter: &NodeStatus) -> String {
        let own = voter.founder.as_ref().map(|(address, _)| address.clone());
        own.or(self.peers.address_of(voter.id)).unwrap_or_default()
    }
}

fn is_local(address: IpAddr) -> bool {
    address.is_loopback() || UdpSocket::bind((address, 0)).is_ok()
}

async fn install_import(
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
