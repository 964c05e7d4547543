//! Serves Kafka's tools on the controller listener.
//!
//! The control thread owns that port, and has done any TLS handshake. It relays the bytes of a
//! connection that turns out to speak Kafka's protocol, so that the usual handlers answer it.

use std::rc::Rc;

use super::handshake;
use super::request_loops::{self, Start};
use crate::quorum::RelayedConnection;
use crate::runtime::Socket;
use crate::server::connection::ClientConnection;
use crate::server::limits::{ConnectionMemory, ExceededLimit};
use crate::server::shard::Shard;

pub async fn serve_relayed(shard: Rc<Shard>, relayed: RelayedConnection) {
    let (node, address) = (&shard.node, relayed.peer.ip());
    if node
        .quota_tracker
        .admit_address(shard.image().quotas(), address)
        .is_err()
    {
        return ExceededLimit::Rate.log(address);
    }
    let _permit = match node
        .connection_limiter
        .admit((address, shard.config().listeners.len()), false)
    {
        Ok(permit) => permit,
        Err(limit) => return limit.log(address),
    };
    let Ok(socket) = Socket::local(relayed.stream) else {
        return;
    };
    let memory = ConnectionMemory::new(&shard.memory, socket.traffic.clone());
    let admitted =
        handshake::authenticate_relayed(&shard, socket, relayed.peer, relayed.certificate);
    if let Some((stream, identity)) = admitted.await {
        let name = shard.node.listeners.quorum.settings.name.as_str().into();
        let connection = ClientConnection::new(shard, stream, identity, relayed.peer, name, memory);
        request_loops::run(connection, Start::Relayed).await;
    }
}
