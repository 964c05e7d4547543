//! Checks PLAIN passwords against salted credentials, which takes milliseconds each.
//!
//! One thread does that for all shards. It takes the peers' addresses in turn, so a flood from one
//! delays another by one check, and it rests after a wrong password, so guesses use a quarter of a
//! core at most. A password that has passed is known by a keyed hash, and does not queue again.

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

const REST_PER_WORK: u32 = 3;
const KEPT_FINGERPRINTS: usize = 16384;

type Passed = Mutex<HashSet<Vec<u8>>>;

struct Job {
    source: IpAddr,
    check: PasswordCheck,
    fingerprint: Vec<u8>,
    reply: oneshot::Sender<bool>,
}

/// The thread ends when this is dropped.
pub struct Passwords {
    jobs: mpsc::Sender<Job>,
    passed: Arc<Passed>,
    key: Vec<u8>,
}

impl Passwords {
    pub fn start(listeners: &Listeners) -> io::Result<Self> {
        let ((jobs, queue), passed) = (mpsc::channel(), Arc::<Passed>::default());
        if (listeners.clients.iter()).any(|listener| listener.enabled_mechanism("PLAIN").is_some())
        {
            let passed = passed.clone();
            let thread = std::thread::Builder::new().name("hayase-logins".into());
            thread.spawn(move || work(&queue, &passed))?;
        }
        let key = scram::new_salt();
        Ok(Self { jobs, passed, key })
    }

    pub async fn check(&self, peer: IpAddr, check: PasswordCheck) -> bool {
        let fingerprint = check.fingerprint(&self.key);
        if lock(&self.passed).contains(&fingerprint) {
            return true;
        }
        let (reply, answer) = oneshot::channel();
        let job = Job {
            source: source(peer),
            check,
            fingerprint,
            reply,
        };
        self.jobs.send(job).is_ok() && runtime::bridge(answer).await.unwrap_or(false)
    }
}

fn lock(passed: &Passed) -> MutexGuard<'_, HashSet<Vec<u8>>> {
    passed.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One host often has a whole /64 of IPv6 addresses.
fn source(peer: IpAddr) -> IpAddr {
    match peer {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        IpAddr::V4(_) => peer,
    }
}

fn work(queue: &Receiver<Job>, passed: &Passed) {
    let mut turns = Turns::default();
    loop {
        queue.try_iter().for_each(|job| turns.push(job.source, job));
        let Some(job) = turns.pop().or_else(|| queue.recv().ok()) else {
            return;
        };
        if job.reply.is_closed() {
            continue;
        }
        let (start, is_known) = (Instant::now(), lock(passed).contains(&job.fingerprint));
        let passes = is_known || job.check.passes();
        if passes {
            let mut passed = lock(passed);
            if passed.len() >= KEPT_FINGERPRINTS {
                passed.clear();
            }
            passed.insert(job.fingerprint);
        }
        let _ = job.reply.send(passes);
        if !passes {
            std::thread::sleep(start.elapsed() * REST_PER_WORK);
        }
    }
}

/// A queue for each source, served one item at a time.
struct Turns<T> {
    queues: HashMap<IpAddr, VecDeque<T>>,
    order: VecDeque<IpAddr>,
}

impl<T> Default for Turns<T> {
    fn default() -> Self {
        let (queues, order) = Default::default();
        Self { queues, order }
    }
}

impl<T> Turns<T> {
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
        let mut turns = Turns::default();
        for guess in 0..100 {
            let address = format!("2001:db8::{guess}").parse().unwrap();
            turns.push(source(address), guess);
        }
        turns.push(source("2001:db8:0:1::1".parse().unwrap()), -1);
        let order: Vec<_> = std::iter::from_fn(|| turns.pop()).collect();
        assert_eq!((&order[..3], order.len()), (&[0, -1, 1][..], 101));
        assert!(turns.queues.is_empty());
    }
}
