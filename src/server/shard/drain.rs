//! After a controlled shutdown has moved leadership away, waits for requests in flight to be
//! answered.
//!
//! Their responses carry the error that redirects the client to the new leader. A closed connection
//! would leave the client unsure whether its request took effect.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::Shard;
use crate::runtime;

const QUIET_PERIOD: Duration = Duration::from_millis(100);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// Counts a shard's requests, except fetches, which are safe to repeat.
#[derive(Default)]
pub struct RequestCounter {
    begun: Cell<u64>,
    ended: Rc<Cell<u64>>,
}

/// A request that has not been answered yet.
pub struct InFlightRequest(Rc<Cell<u64>>);

impl RequestCounter {
    pub fn begin(&self) -> InFlightRequest {
        self.begun.set(self.begun.get() + 1);
        InFlightRequest(self.ended.clone())
    }
}

impl Drop for InFlightRequest {
    fn drop(&mut self) {
        self.0.set(self.0.get() + 1);
    }
}

/// Returns when every shard has had no request for [`QUIET_PERIOD`], or after [`DRAIN_TIMEOUT`].
pub async fn drain(first: Rc<Shard>) {
    let began = Instant::now();
    let is_quiet = |shard: Rc<Shard>| async move {
        let ended = shard.requests.ended.get();
        runtime::sleep(QUIET_PERIOD).await;
        shard.requests.begun.get() == ended
    };
    while first.call_all(is_quiet).await.contains(&false) && began.elapsed() < DRAIN_TIMEOUT {}
}
