//! openraft's calls to a peer that does not answer.

use std::sync::Arc;
use std::time::Duration;

use openraft::network::RPCOption;
use openraft::raft::AppendEntriesRequest;
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};
use tokio::net::TcpListener;

use crate::quorum::network::RaftClientFactory;
use crate::quorum::peers::QuorumPeers;
use crate::quorum::types::Vote;

#[tokio::test]
async fn a_heartbeat_times_out_before_its_connection_does() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let peers = Arc::new(QuorumPeers::new(1.into(), Arc::default(), Arc::default()));
    peers.set_addresses([(2.into(), silent.local_addr().unwrap().to_string())].into());
    let (mut network, node) = (RaftClientFactory(peers), BasicNode::default());
    let mut link = network.new_client(2.into(), &node).await;
    let heartbeat = AppendEntriesRequest {
        vote: Vote::new_committed(1, 1.into()),
        prev_log_id: None,
        entries: Vec::new(),
        leader_commit: None,
    };
    let interval = RPCOption::new(Duration::from_millis(1));
    let error = link.append_entries(heartbeat, interval).await.unwrap_err();
    assert!(error.to_string().contains("overdue"), "{error}");
}
