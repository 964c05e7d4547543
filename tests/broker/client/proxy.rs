//! A broker behind a proxy that cuts every connection after a random number of bytes.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use crate::support::Broker;

pub struct Proxied {
    pub broker: Broker,
    pub address: SocketAddr,
    cuts: Arc<AtomicUsize>,
    stopped: Arc<AtomicBool>,
}

impl Proxied {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let broker =
            Broker::start_with(&[("advertised.listeners", &format!("PLAINTEXT://{address}"))]);
        let upstream = broker.address();
        let (cuts, stopped) = (
            Arc::new(AtomicUsize::new(0)),
            Arc::new(AtomicBool::new(false)),
        );
        let proxied = Self {
            broker,
            address,
            cuts: cuts.clone(),
            stopped: stopped.clone(),
        };
        thread::spawn(move || {
            let mut random = fastrand::Rng::with_seed(1);
            for client in listener
                .incoming()
                .flatten()
                .take_while(|_| !stopped.load(Ordering::SeqCst))
            {
                let Ok(broker) = TcpStream::connect(upstream) else {
                    continue;
                };
                // Cutting the way back loses the replies to batches that were written.
                let (out_bytes, back_bytes) =
                    (random.usize(2_000..40_000), 300 << random.u32(0..8));
                let ways = [
                    (
                        client.try_clone().unwrap(),
                        broker.try_clone().unwrap(),
                        out_bytes,
                    ),
                    (broker, client, back_bytes),
                ];
                for (from, to, budget_bytes) in ways {
                    let cuts = cuts.clone();
                    thread::spawn(move || {
                        cuts.fetch_add(forward(from, to, budget_bytes).into(), Ordering::SeqCst)
                    });
                }
            }
        });
        proxied
    }

    pub fn cuts(&self) -> usize {
        self.cuts.load(Ordering::SeqCst)
    }
}

/// Returns whether it cut the connection.
fn forward(mut from: TcpStream, mut to: TcpStream, mut budget_bytes: usize) -> bool {
    let _ = to.set_nodelay(true);
    let mut buffer = [0; 4096];
    while let Ok(read @ 1..) = from.read(&mut buffer[..budget_bytes.min(4096)]) {
        budget_bytes -= read;
        if to.write_all(&buffer[..read]).is_err() || budget_bytes == 0 {
            break;
        }
    }
    let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
    budget_bytes == 0
}

impl Drop for Proxied {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::SeqCst);
        // Ends the wait for the next connection.
        let _ = TcpStream::connect(self.address);
    }
}
