//! Counts one shard's traffic by user and client id, from one scrape to the next.
//!
//! A connection looks its counters up once, at its first request. Counting is then a plain addition.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;

use crate::log_text::shortened;
use crate::security::Principal;

/// Clients that have gone are kept for the next scrape, up to about this many or as many as are connected.
const MIN_KEPT: usize = 1000;

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ClientKey {
    pub user: Principal,
    pub client_id: Arc<str>,
}

#[derive(Clone, Copy)]
pub enum Measure {
    Requests,
    InBytes,
    OutBytes,
}

impl Measure {
    pub const ALL: [Self; 3] = [Self::Requests, Self::InBytes, Self::OutBytes];
}

/// By [`Measure`].
pub type Amounts = [u64; Measure::ALL.len()];

#[derive(Default)]
pub struct ClientCounters([Cell<u64>; Measure::ALL.len()]);

impl ClientCounters {
    pub fn add(&self, measure: Measure, amount: usize) {
        self.0[measure as usize].update(|sum| sum + amount as u64);
    }
}

#[derive(Default)]
pub struct ClientTraffic {
    clients: RefCell<HashMap<ClientKey, Rc<ClientCounters>>>,
    /// How many were left when those that have gone were last removed.
    connected: Cell<usize>,
}

impl ClientTraffic {
    /// The client counts as connected while its counters are held.
    pub fn counters_of(&self, user: Principal, client_id: &str) -> Rc<ClientCounters> {
        if self.clients.borrow().len() >= 2 * self.connected.get() + MIN_KEPT {
            self.forget_those_gone();
        }
        let client_id = shortened(client_id).into();
        let clients = &mut self.clients.borrow_mut();
        clients
            .entry(ClientKey { user, client_id })
            .or_default()
            .clone()
    }

    /// The traffic since the last call, of the clients that had any.
    pub fn take(&self) -> Vec<(ClientKey, Amounts)> {
        let mut taken = Vec::new();
        for (key, counters) in self.clients.borrow().iter() {
            let amounts = counters.0.each_ref().map(Cell::take);
            taken.extend((amounts != Amounts::default()).then(|| (key.clone(), amounts)));
        }
        self.forget_those_gone();
        taken
    }

    fn forget_those_gone(&self) {
        let clients = &mut self.clients.borrow_mut();
        clients.retain(|_, counters| Rc::strong_count(counters) > 1);
        self.connected.set(clients.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_that_have_gone_take_bounded_room_and_displace_none_that_stays() {
        let traffic = ClientTraffic::default();
        let of = |id: usize| traffic.counters_of(Principal::anonymous(), &id.to_string());
        let staying = of(0);
        (0..10 * MIN_KEPT).for_each(|id| of(id).add(Measure::InBytes, 1));
        assert!(traffic.take().len() <= MIN_KEPT + 2);
        staying.add(Measure::OutBytes, 7);
        assert_eq!(
            Vec::from_iter(traffic.take().into_iter().map(|it| it.1)),
            [[0, 0, 7]]
        );
    }
}
