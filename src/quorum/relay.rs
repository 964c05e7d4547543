//! Passes the connections on the controller listener that speak Kafka's protocol on to a shard.

use std::io;
use std::net::SocketAddr;
use std::sync::OnceLock;

use rustls::pki_types::CertificateDer;
use tokio::net::UnixStream;
use tokio::sync::Semaphore;

use super::channel::Channel;

/// Few, since they may be unauthenticated, and must not keep nodes from connecting.
const MAX_RELAYED: usize = 64;

pub struct RelayedConnection {
    /// Carries the connection's bytes, decrypted.
    pub stream: std::os::unix::net::UnixStream,
    pub peer: SocketAddr,
    /// Verified against the listener's trust store.
    pub certificate: Option<CertificateDer<'static>>,
}

pub struct Relay {
    /// Unset until the shards can serve.
    pub receiver: OnceLock<Box<dyn Fn(RelayedConnection) + Send + Sync>>,
    slots: Semaphore,
}

impl Default for Relay {
    fn default() -> Self {
        Self {
            receiver: OnceLock::new(),
            slots: Semaphore::new(MAX_RELAYED),
        }
    }
}

impl Relay {
    /// Returns when the connection has ended.
    pub async fn pass_on(
        &self,
        channel: Channel,
        peer: SocketAddr,
        certificate: Option<CertificateDer<'static>>,
    ) -> io::Result<()> {
        let (Some(receiver), Ok(_slot)) = (self.receiver.get(), self.slots.try_acquire()) else {
            return Ok(());
        };
        let (ours, theirs) = UnixStream::pair()?;
        receiver(RelayedConnection {
            stream: theirs.into_std()?,
            peer,
            certificate,
        });
        let (mut from_peer, mut to_peer) = tokio::io::split(channel);
        let (mut from_shard, mut to_shard) = ours.into_split();
        // Not until both directions have ended: a peer must not keep its slot once the shard has closed.
        tokio::select! {
            sent = tokio::io::copy(&mut from_peer, &mut to_shard) => sent.map(drop),
            received = tokio::io::copy(&mut from_shard, &mut to_peer) => received.map(drop),
        }
    }
}
