//! Takes a connection to another shard, between two of its requests.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use crate::runtime::Socket;
use crate::security::Identity;
use crate::server::affinity::Affinity;
use crate::server::api::Sessions;
use crate::server::connection::ClientConnection;
use crate::server::fetch::{FetchSessions, SavedSession};
use crate::server::limits::ConnectionMemory;
use crate::server::shard::Shard;
use crate::server::stats::Event;
use crate::server::stream::{DetachedStream, Stream};
use crate::server::view::ShardId;

/// What the loop that reads requests has when it stops for a move.
pub(super) struct ReaderState {
    pub target: ShardId,
    /// Read from the socket, and not yet a request.
    pub unread: Vec<u8>,
    pub fetch_session: Option<SavedSession>,
}

/// A connection that has answered all its requests, and belongs to no shard.
pub(super) struct MovingConnection {
    pub reader: ReaderState,
    stream: DetachedStream,
    identity: Identity,
    session_end: Option<Instant>,
    peer: SocketAddr,
    number: u64,
    listener: Arc<str>,
    is_peer: bool,
    affinity: Affinity,
}

/// Call once the connection's window has ended. Gives the shard that it should move to.
pub(super) fn choose_shard(connection: &ClientConnection, sessions: &Sessions) -> Option<ShardId> {
    let (shard, affinity) = (&connection.shard, &mut *connection.affinity.borrow_mut());
    // Ending a share session would release its records.
    if !shard.image().local().shard_balance_connections || !sessions.share.is_empty() {
        affinity.restart_window(shard.id, &shard.traffic);
        return None;
    }
    affinity.end_window(shard.id, &shard.traffic, &mut shard.node.busy_fractions())
}

impl MovingConnection {
    pub fn detach(connection: ClientConnection, reader: ReaderState) -> Self {
        Self {
            reader,
            stream: connection.stream.detach(),
            identity: connection.identity,
            session_end: connection.session_end.get(),
            peer: connection.peer,
            number: connection.number,
            listener: connection.listener,
            is_peer: connection.memory.is_peer.get(),
            affinity: connection.affinity.into_inner(),
        }
    }

    /// Also gives its sessions and its unread bytes. `None` if the client has left.
    pub fn attach(mut self, shard: Rc<Shard>) -> Option<(ClientConnection, Sessions, Vec<u8>)> {
        let socket = Socket::new(self.stream.socket).ok()?;
        let memory = ConnectionMemory::new(&shard.memory, socket.traffic.clone());
        memory.is_peer.set(self.is_peer);
        let mut sessions = Sessions::default();
        if let Some(saved) = self.reader.fetch_session
            && memory.try_keep_session(saved.size_bytes)
        {
            sessions.fetch = FetchSessions::restore(&shard, saved);
        }
        self.affinity.restart_window(shard.id, &shard.traffic);
        let stream = Stream::attach(socket, self.stream.tls);
        let mut connection = ClientConnection::new(
            shard,
            stream,
            self.identity,
            self.peer,
            self.listener,
            memory,
        );
        connection.number = self.number;
        connection.session_end.set(self.session_end);
        connection.affinity.replace(self.affinity);
        Event::ConnectionMoved.count();
        Some((connection, sessions, self.reader.unread))
    }
}
