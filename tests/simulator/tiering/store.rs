//! The remote store that all nodes share, and its faults. `broker::SimStore` is a node's client of it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use hayase::protocol::Offset;

use super::{Scan, catalogue};
use crate::oracle::Checked;
use crate::sim::{Sim, trace};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreFault {
    Slow,
    Down,
    /// A write takes effect, and its request fails.
    LosesAnswers,
    /// A request fails, and its write takes effect seconds later.
    WritesLate,
    /// A multipart upload fails between two parts, a download half-way, or a removal between two objects.
    CutsRequests,
    /// A put is acknowledged, and nothing is stored.
    LosesWrites,
    ChangesWrites,
    ChangesReads,
}

impl StoreFault {
    pub const ALL: [Self; 8] = [
        Self::Slow,
        Self::Down,
        Self::LosesAnswers,
        Self::WritesLate,
        Self::CutsRequests,
        Self::LosesWrites,
        Self::ChangesWrites,
        Self::ChangesReads,
    ];

    pub(super) fn inflict(self, sim: &mut Sim) {
        let until_ms = sim.within(2_500);
        trace!(sim, "FAULT of the store: {self:?}, until {until_ms}");
        sim.store.faulty_until_ms[self as usize] = until_ms;
    }

    /// Whether it strikes one request now.
    pub fn strikes(self, sim: &mut Sim) -> bool {
        sim.now_ms < sim.store.faulty_until_ms[self as usize]
            && sim.chance(if self == Self::Down { 1000 } else { 300 })
    }
}

pub type Objects = Rc<RefCell<BTreeMap<String, Bytes>>>;

#[derive(Default)]
pub struct StoreState {
    pub objects: Objects,
    faulty_until_ms: [i64; StoreFault::ALL.len()],
    /// Writes that have been sent, and have not taken effect.
    pub writes_in_flight: usize,
    /// By partition, the latest scan that began after the faults.
    pub scans: [Option<Scan>; 2],
}

impl StoreState {
    pub(super) fn has_scanned(&self, partition: usize, end: Offset) -> bool {
        (self.scans[partition].as_ref()).is_some_and(|it| it.end == end)
    }
}

/// It takes effect even if its sender has crashed meanwhile.
pub enum Write {
    Put(String, Bytes),
    Delete(Vec<String>),
}

impl Write {
    pub(super) fn apply(self, sim: &mut Sim) -> Checked {
        sim.store.writes_in_flight -= 1;
        let keys = match self {
            Self::Put(key, bytes) => {
                trace!(sim, "the store puts {} bytes in {key}", bytes.len());
                (sim.store.objects.borrow_mut()).insert(key.clone(), bytes);
                vec![key]
            }
            Self::Delete(keys) => {
                trace!(sim, "the store deletes {keys:?}");
                (sim.store.objects.borrow_mut()).retain(|key, _| !keys.contains(key));
                keys
            }
        };
        catalogue::check_changed_objects(sim, &keys)
    }
}
