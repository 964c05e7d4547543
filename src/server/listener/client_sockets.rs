//! Tracks every accepted socket, so that the control thread can close them all while the disk
//! hangs.
//!
//! A shard may then be blocked in a write. Without this, clients and other brokers would wait for
//! their request timeouts, on new connections too, before looking for the new leaders.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use tokio::sync::watch;

const ACCEPT_INTERVAL: Duration = Duration::from_millis(10);
/// Keeps a flood of connections from delaying Raft, which shares the thread.
const MAX_ACCEPTS_PER_ROUND: usize = 256;

#[derive(Default)]
pub struct ClientSockets(Mutex<SocketList>);

#[derive(Default)]
struct SocketList {
    sockets: Vec<Weak<TcpStream>>,
    is_refusing: bool,
}

impl ClientSockets {
    fn state(&self) -> MutexGuard<'_, SocketList> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns `None`, and so closes the connection, while clients are being refused.
    pub fn register(&self, stream: TcpStream) -> Option<Arc<TcpStream>> {
        let mut state = self.state();
        if state.is_refusing {
            return None;
        }
        let (sockets, stream) = (&mut state.sockets, Arc::new(stream));
        // Doubling the capacity keeps the amortized cost of pruning constant.
        if sockets.len() == sockets.capacity() {
            sockets.retain(|socket| socket.strong_count() > 0);
            sockets.reserve(sockets.len());
        }
        sockets.push(Arc::downgrade(&stream));
        Some(stream)
    }

    /// Closes every connection, old or new, while `must_refuse` is true. `listeners` must be
    /// non-blocking.
    pub async fn refuse_while(
        self: Arc<Self>,
        mut must_refuse: watch::Receiver<bool>,
        listeners: Vec<TcpListener>,
    ) {
        while must_refuse.wait_for(|must| *must).await.is_ok() {
            let refusing = SocketList {
                sockets: Vec::new(),
                is_refusing: true,
            };
            let open = std::mem::replace(&mut *self.state(), refusing).sockets;
            for socket in open.iter().filter_map(Weak::upgrade) {
                // Fails only if the peer has already disconnected.
                let _ = socket.shutdown(Shutdown::Both);
            }
            while *must_refuse.borrow() {
                for listener in &listeners {
                    let waiting = listener.incoming().map_while(Result::ok);
                    waiting.take(MAX_ACCEPTS_PER_ROUND).for_each(drop);
                }
                tokio::time::sleep(ACCEPT_INTERVAL).await;
            }
            self.state().is_refusing = false;
        }
    }
}
