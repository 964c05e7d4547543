//! Every accepted connection, so that the control thread can close them all while the disk hangs.
//!
//! A shard may then be blocked in a write. Clients and other brokers would wait out their request
//! timeouts on it, and on new connections too, before they looked for the new leaders.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use tokio::sync::watch;

const ACCEPT_INTERVAL: Duration = Duration::from_millis(10);
/// In one round, so that a flood of connections does not hold up Raft.
const MOST_ACCEPTS: usize = 256;

#[derive(Default)]
pub struct ClientSockets(Mutex<State>);

#[derive(Default)]
struct State {
    sockets: Vec<Weak<TcpStream>>,
    is_refusing: bool,
}

impl ClientSockets {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Closes the connection instead while clients are refused.
    pub fn register(&self, stream: TcpStream) -> Option<Arc<TcpStream>> {
        let mut state = self.state();
        if state.is_refusing {
            return None;
        }
        let (sockets, stream) = (&mut state.sockets, Arc::new(stream));
        // Leaving room for as many again keeps the cost of each connection constant.
        if sockets.len() == sockets.capacity() {
            sockets.retain(|socket| socket.strong_count() > 0);
            sockets.reserve(sockets.len());
        }
        sockets.push(Arc::downgrade(&stream));
        Some(stream)
    }

    /// Closes every connection, old or new, whenever `must_refuse` holds. `listeners` must not block.
    pub async fn refuse_while(
        self: Arc<Self>,
        mut must_refuse: watch::Receiver<bool>,
        listeners: Vec<TcpListener>,
    ) {
        while must_refuse.wait_for(|must| *must).await.is_ok() {
            let refusing = State {
                sockets: Vec::new(),
                is_refusing: true,
            };
            let open = std::mem::replace(&mut *self.state(), refusing).sockets;
            for socket in open.iter().filter_map(Weak::upgrade) {
                // It fails only if the peer has gone already.
                let _ = socket.shutdown(Shutdown::Both);
            }
            while *must_refuse.borrow() {
                for listener in &listeners {
                    let waiting = listener.incoming().map_while(Result::ok);
                    waiting.take(MOST_ACCEPTS).for_each(drop);
                }
                tokio::time::sleep(ACCEPT_INTERVAL).await;
            }
            self.state().is_refusing = false;
        }
    }
}
