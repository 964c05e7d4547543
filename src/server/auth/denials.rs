//! Logs ACL denials, with a rate limit so that a client cannot flood the log.
//!
//! In each period a shard logs each distinct denial once, up to a limit. A suppressed denial
//! allocates nothing.

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use foldhash::fast::FixedState;
use smallvec::SmallVec;
use tracing::warn;

use crate::log_text::{quoted, start_of};
use crate::security::Principal;
use crate::security::acl::{Operation, ResourceType};
use crate::server::stats::Event;

const PERIOD: Duration = Duration::from_secs(10);
const LINES_PER_PERIOD: usize = 16;

#[derive(Default)]
struct DenialThrottle {
    since: Option<Instant>,
    /// Hashes of the denials logged in this period.
    logged: SmallVec<[u64; LINES_PER_PERIOD]>,
    unlogged: u64,
}

thread_local! {
    static DENIALS: RefCell<DenialThrottle> = RefCell::default();
}

impl DenialThrottle {
    /// `None` if this denial is suppressed. Otherwise the number suppressed since the last line.
    fn admit(&mut self, hash: u64, now: Instant) -> Option<u64> {
        if self.since.is_none_or(|since| now - since >= PERIOD) {
            self.since = Some(now);
            self.logged.clear();
        }
        if self.logged.len() == LINES_PER_PERIOD || self.logged.contains(&hash) {
            self.unlogged += 1;
            return None;
        }
        self.logged.push(hash);
        Some(std::mem::take(&mut self.unlogged))
    }
}

pub fn log_denial(
    who: &Principal,
    host: IpAddr,
    operation: Operation,
    kind: ResourceType,
    name: &str,
) {
    Event::Denied.count();
    let hash = FixedState::default().hash_one((who, operation, kind, start_of(name)));
    let Some(unlogged) = DENIALS.with_borrow_mut(|it| it.admit(hash, Instant::now())) else {
        return;
    };
    let (user, host) = (who.name().escape_debug(), host.to_canonical());
    let name = quoted(name);
    let more = match unlogged {
        0 => String::new(),
        count => format!(" ({count} earlier denials were not logged)"),
    };
    warn!("denied {operation:?} on {kind:?} {name} to User:{user} from {host}{more}");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_hides_no_other_denial_and_a_flood_is_counted() {
        let (mut denials, now) = (DenialThrottle::default(), Instant::now());
        let first = [1, 1, 1, 2].map(|hash| denials.admit(hash, now));
        assert_eq!(first, [Some(0), None, None, Some(2)]);
        let flood = (3..1003).filter_map(|hash| denials.admit(hash, now));
        assert_eq!(flood.count(), LINES_PER_PERIOD - 2);
        assert_eq!(denials.admit(1, now + PERIOD), Some(986));
    }
}
