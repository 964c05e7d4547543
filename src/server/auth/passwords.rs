//! Checks PLAIN passwords against salted credentials, which takes milliseconds each.
//!
//! One thread serves all shards. It serves client addresses round-robin, so a flood from one
//! address delays another by one check. It sleeps after a wrong password, so guessing uses at most
//! a quarter of a core. A verified password is cached as a keyed hash, and does not queue again.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tokio::sync::oneshot;

use crate::runtime;
use crate::security::sasl::PasswordCheck;
use crate::security::{Listeners, scram};

const FAILURE_BACKOFF_FACTOR: u32 = 3;
const KEPT_FINGERPRINTS: usize = 16384;

type VerifiedFingerprints = Mutex<HashSet<Vec<u8>>>;

struct PasswordJob {
    source: IpAddr,
    check: PasswordCheck,
    fingerprint: Vec<u8>,
    reply: oneshot::Sender<bool>,
}

/// The thread ends when this is dropped.
pub struct PasswordVerifier {
    jobs: mpsc::Sender<PasswordJob>,
    verified: Arc<VerifiedFingerprints>,
    key: Vec<u8>,
}

impl PasswordVerifier {
    pub fn start(listeners: &Listeners) -> io::Result<Self> {
        let ((jobs, queue), verified) = (mpsc::channel(), Arc::<VerifiedFingerprints>::default());
        if listeners
            .all()
            .any(|listener| listener.enabled_mechanism("PLAIN").is_some())
        {
            let verified = verified.clone();
            let thread = std::thread::Builder::new().name("hayase-logins".into());
            thread.spawn(move || run_checks(&queue, &verified))?;
        }
        let key = scram::new_salt();
        Ok(Self {
            jobs,
            verified,
            key,
        })
    }

    pub async fn check(&self, peer: IpAddr, check: PasswordCheck) -> bool {
        let fingerprint = check.fingerprint(&self.key);
        if lock(&self.verified).contains(&fingerprint) {
            return true;
        }
        let (reply, answer) = oneshot::channel();
        let job = PasswordJob {
            source: source(peer),
            check,
            fingerprint,
            reply,
        };
        self.jobs.send(job).is_ok() && runtime::bridge(answer).await.unwrap_or(false)
    }
}

fn lock(verified: &VerifiedFingerprints) -> MutexGuard<'_, HashSet<Vec<u8>>> {
    verified.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One host often has a whole /64 of IPv6 addresses.
fn source(peer: IpAddr) -> IpAddr {
    match peer {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        IpAddr::V4(_) => peer,
    }
}

fn run_checks(queue: &Receiver<PasswordJob>, verified: &VerifiedFingerprints) {
    let mut pending = RoundRobinQueue::default();
    loop {
        queue
            .try_iter()
            .for_each(|job| pending.push(job.source, job));
        let Some(job) = pending.pop().or_else(|| queue.recv().ok()) else {
            return;
        };
        if job.reply.is_closed() {
            continue;
        }
        let (start, is_known) = (Instant::now(), lock(verified).contains(&job.fingerprint));
        let passes = is_known || job.check.passes();
        if passes {
            let mut verified = lock(verified);
            if verified.len() >= KEPT_FINGERPRINTS {
                verified.clear();
            }
            verified.insert(job.fingerprint);
        }
        let _ = job.reply.send(passes);
        if !passes {
            std::thread::sleep(start.elapsed() * FAILURE_BACKOFF_FACTOR);
        }
    }
}

/// A queue for each source, served one item at a time.
struct RoundRobinQueue<T> {
    queues: HashMap<IpAddr, VecDeque<T>>,
    order: VecDeque<IpAddr>,
}

impl<T> Default for RoundRobinQueue<T> {
    fn default() -> Self {
        let (queues, order) = Default::default();
        Self { queues, order }
    }
}

impl<T> RoundRobinQueue<T> {
    fn push(&mut self, source: IpAddr, item: T) {
        let queue = self.queues.entry(source).or_default();
        if queue.is_empty() {
            self.order.push_back(source);
        }
        queue.push_back(item);
    }

    fn pop(&mut self) -> Option<T> {
        let source = self.order.pop_front()?;
        let mut queue = self.queues.remove(&source)?;
        let item = queue.pop_front();
        if !queue.is_empty() {
            self.order.push_back(source);
            self.queues.insert(source, queue);
        }
        item
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_from_one_host_delays_another_by_one_check() {
        let mut pending = RoundRobinQueue::default();
        for guess in 0..100 {
            let address = format!("2001:db8::{guess}").parse().unwrap();
            pending.push(source(address), guess);
        }
        pending.push(source("2001:db8:0:1::1".parse().unwrap()), -1);
        let order: Vec<_> = std::iter::from_fn(|| pending.pop()).collect();
        assert_eq!((&order[..3], order.len()), (&[0, -1, 1][..], 101));
        assert!(pending.queues.is_empty());
    }
}
