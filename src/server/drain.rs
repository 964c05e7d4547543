//! Lets a broker that has handed over its partitions answer the requests that are on their way.
//!
//! Each such answer names the error that sends its client to the new leader. A closed connection
//! would leave the client to guess whether its request was carried out.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::shard::Shard;
use crate::runtime;

const QUIET: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(1);

/// Counts a shard's requests, but for fetches, which a client loses nothing by repeating.
#[derive(Default)]
pub struct Requests {
    begun: Cell<u64>,
    ended: Rc<Cell<u64>>,
}

/// A request that has not been answered yet.
pub struct Unanswered(Rc<Cell<u64>>);

impl Requests {
    pub fn begin(&self) -> Unanswered {
        self.begun.set(self.begun.get() + 1);
        Unanswered(self.ended.clone())
    }
}

impl Drop for Unanswered {
    fn drop(&mut self) {
        self.0.set(self.0.get() + 1);
    }
}

/// Returns when no shard has had a request for a moment, or after [`PATIENCE`].
pub async fn drain(first: Rc<Shard>) {
    let began = Instant::now();
    let is_quiet = |shard: Rc<Shard>| async move {
        let ended = shard.requests.ended.get();
        runtime::sleep(QUIET).await;
        shard.requests.begun.get() == ended
    };
    while first.call_all(is_quiet).await.contains(&false) && began.elapsed() < PATIENCE {}
}
