//! Logs what ACLs deny, without letting a client flood the log.
//!
//! In each period a shard logs a denial once, and only so many different ones. Noting one that is not
//! logged allocates nothing.

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use foldhash::fast::FixedState;
use smallvec::SmallVec;
use tracing::warn;

use super::stats::Event;
use crate::security::Principal;
use crate::security::acl::{Operation, ResourceType};

const PERIOD: Duration = Duration::from_secs(10);
const LINES_PER_PERIOD: usize = 16;
/// A client chooses the length of a name.
const SHOWN_BYTES: usize = 256;

#[derive(Default)]
struct Denials {
    since: Option<Instant>,
    /// Hashes of those logged in this period.
    logged: SmallVec<[u64; LINES_PER_PERIOD]>,
    unlogged: u64,
}

thread_local! {
    static DENIALS: RefCell<Denials> = RefCell::default();
}

impl Denials {
    /// If this one is to be logged: how many were not since the last line.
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

pub(super) fn note(
    who: &Principal,
    host: IpAddr,
    operation: Operation,
    kind: ResourceType,
    name: &str,
) {
    Event::Denied.count();
    let name = &name[..name.floor_char_boundary(SHOWN_BYTES)];
    let hash = FixedState::default().hash_one((who, operation, kind, name));
    let Some(unlogged) = DENIALS.with_borrow_mut(|it| it.admit(hash, Instant::now())) else {
        return;
    };
    let (user, host) = (who.name().escape_debug(), host.to_canonical());
    let more = match unlogged {
        0 => String::new(),
        count => format!(" ({count} earlier denials were not logged)"),
    };
    warn!("denied {operation:?} on {kind:?} {name:?} to User:{user} from {host}{more}");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_hides_no_other_denial_and_a_flood_is_counted() {
        let (mut denials, now) = (Denials::default(), Instant::now());
        let first = [1, 1, 1, 2].map(|hash| denials.admit(hash, now));
        assert_eq!(first, [Some(0), None, None, Some(2)]);
        let flood = (3..1003).filter_map(|hash| denials.admit(hash, now));
        assert_eq!(flood.count(), LINES_PER_PERIOD - 2);
        assert_eq!(denials.admit(1, now + PERIOD), Some(986));
    }
}
