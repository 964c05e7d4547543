//! A proxy that counts connections, and can cut each after a random number of bytes, or all at once.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;

use kafka_protocol::messages::ApiKey;

use crate::support::Broker;

pub struct Proxy {
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    connections: AtomicUsize,
    /// Two for each connection that has ended.
    ended_ways: AtomicUsize,
    cuts: AtomicUsize,
    is_cutting: AtomicBool,
    is_blocked: AtomicBool,
    stopped: AtomicBool,
    hook: OnceLock<(ApiKey, Box<dyn Fn() + Send + Sync>)>,
}

impl Proxy {
    /// With a broker that advertises it.
    pub fn with_broker(cutting: bool) -> (Self, Broker) {
        let mut broker = Broker::builder().build();
        let proxy = Self::start(broker.address(), cutting);
        broker.set(
            "advertised.listeners",
            format!("PLAINTEXT://{}", proxy.address),
        );
        broker.start_again();
        (proxy, broker)
    }

    pub fn start(upstream: SocketAddr, cutting: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let shared = Arc::<Shared>::default();
        shared.is_cutting.store(cutting, Ordering::SeqCst);
        let proxy = Self {
            address: listener.local_addr().unwrap(),
            shared: shared.clone(),
        };
        thread::spawn(move || {
            let mut random = fastrand::Rng::with_seed(1);
            for client in listener
                .incoming()
                .flatten()
                .take_while(|_| !shared.stopped.load(Ordering::SeqCst))
            {
                let Ok(broker) = TcpStream::connect(upstream) else {
                    continue;
                };
                shared.connections.fetch_add(1, Ordering::SeqCst);
                // Cutting the way back loses the replies to batches that were written.
                let (out_bytes, back_bytes) = match shared.is_cutting.load(Ordering::SeqCst) {
                    true => (random.usize(2_000..40_000), 300 << random.u32(0..8)),
                    false => (usize::MAX, usize::MAX),
                };
                let ways = [
                    (
                        client.try_clone().unwrap(),
                        broker.try_clone().unwrap(),
                        out_bytes,
                    ),
                    (broker, client, back_bytes),
                ];
                for (from, to, budget_bytes) in ways {
                    let shared = shared.clone();
                    thread::spawn(move || {
                        let is_cut = forward(from, to, budget_bytes, &shared);
                        shared.cuts.fetch_add(is_cut.into(), Ordering::SeqCst);
                        shared.ended_ways.fetch_add(1, Ordering::SeqCst);
                    });
                }
            }
        });
        proxy
    }

    /// Applies to later connections.
    pub fn stop_cutting(&self) {
        self.shared.is_cutting.store(false, Ordering::SeqCst);
    }

    /// While it is blocked, every connection is cut as soon as it carries a byte.
    pub fn set_blocked(&self, is_blocked: bool) {
        self.shared.is_blocked.store(is_blocked, Ordering::SeqCst);
    }

    /// Calls `hook` before a small request of `api` is passed on.
    pub fn before(&self, api: ApiKey, hook: impl Fn() + Send + Sync + 'static) {
        assert!(self.shared.hook.set((api, Box::new(hook))).is_ok());
    }

    /// How many there have been.
    pub fn connections(&self) -> usize {
        self.shared.connections.load(Ordering::SeqCst)
    }

    pub fn open_connections(&self) -> usize {
        let ended = self.shared.ended_ways.load(Ordering::SeqCst) / 2;
        self.connections() - ended
    }

    pub fn cuts(&self) -> usize {
        self.shared.cuts.load(Ordering::SeqCst)
    }
}

/// Returns whether it cut the connection.
fn forward(
    mut from: TcpStream,
    mut to: TcpStream,
    mut budget_bytes: usize,
    shared: &Shared,
) -> bool {
    let _ = to.set_nodelay(true);
    let mut buffer = [0; 4096];
    while let Ok(read @ 1..) = from.read(&mut buffer[..budget_bytes.min(4096)]) {
        budget_bytes -= read;
        // A request has its API key after its length. A response has the upper half of a small id there.
        if let Some((api, hook)) = shared.hook.get()
            && buffer[..read].get(4..6) == Some(&(*api as i16).to_be_bytes())
        {
            hook();
        }
        if shared.is_blocked.load(Ordering::SeqCst)
            || to.write_all(&buffer[..read]).is_err()
            || budget_bytes == 0
        {
            break;
        }
    }
    let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
    budget_bytes == 0
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Ordering::SeqCst);
        // Ends the wait for the next connection.
        let _ = TcpStream::connect(self.address);
    }
}
