//! Adds up the shards' traffic by client, and picks the busiest clients, so that the number of series
//! is bounded however many clients there are.

use std::collections::BTreeSet;
use std::fmt;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::encoder::{MetricsEncoder, label};
use crate::server::client_traffic::{Amounts, ClientKey, Measure};

/// By each measure.
const MAX_REPORTED: usize = 20;
/// By each measure. The totals of a client that drops out of these start again from 0.
const MAX_TRACKED: usize = 1000;
/// Clients are ranked by their traffic, whose weight halves in this time.
const HALF_LIFE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct ClientTotals {
    amounts: Amounts,
    recent: [f64; Measure::ALL.len()],
}

#[derive(Default)]
pub(super) struct BusiestClients {
    totals: HashMap<ClientKey, ClientTotals>,
    updated: Option<Instant>,
}

impl BusiestClients {
    /// Adds the traffic since the last call. Returns the busiest clients with their totals, sorted.
    pub fn update<'a>(
        &mut self,
        traffic: impl Iterator<Item = &'a (ClientKey, Amounts)>,
        now: Instant,
    ) -> Vec<(ClientKey, Amounts)> {
        let elapsed = now - self.updated.replace(now).unwrap_or(now);
        let weight = 0.5_f64.powf(elapsed.div_duration_f64(HALF_LIFE));
        (self.totals.values_mut().flat_map(|it| &mut it.recent)).for_each(|it| *it *= weight);
        for (key, amounts) in traffic {
            let totals = self.totals.entry(key.clone()).or_default();
            for (index, amount) in amounts.iter().enumerate() {
                totals.amounts[index] += amount;
                totals.recent[index] += *amount as f64;
            }
        }
        let tracked = self.top(MAX_TRACKED);
        self.totals.retain(|key, _| tracked.contains(key));
        let with_totals = |key| {
            let amounts = self.totals[&key].amounts;
            (key, amounts)
        };
        self.top(MAX_REPORTED)
            .into_iter()
            .map(with_totals)
            .collect()
    }

    /// The clients that are among the first `count` by any measure.
    fn top(&self, count: usize) -> BTreeSet<ClientKey> {
        let (mut ranked, mut top) = (Vec::from_iter(&self.totals), BTreeSet::new());
        for index in 0..Measure::ALL.len() {
            ranked.sort_unstable_by(|a, b| {
                b.1.recent[index]
                    .total_cmp(&a.1.recent[index])
                    .then(a.0.cmp(b.0))
            });
            top.extend(ranked.iter().take(count).map(|(key, _)| (*key).clone()));
        }
        top
    }
}

pub(super) fn encode(
    out: &mut MetricsEncoder<'_>,
    clients: &[(ClientKey, Amounts)],
) -> fmt::Result {
    let each = |measure: Measure| {
        clients.iter().map(move |(key, amounts)| {
            let labels = [
                ("user", label(key.user.name())),
                ("client_id", label(&key.client_id)),
            ];
            (labels, amounts[measure as usize])
        })
    };
    let help = "The requests of one of the busiest clients.";
    out.counters("hayase_client_requests", help, each(Measure::Requests))?;
    out.counters(
        "hayase_client_in_bytes",
        "Their size.",
        each(Measure::InBytes),
    )?;
    let help = "The size of its responses.";
    out.counters("hayase_client_out_bytes", help, each(Measure::OutBytes))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::security::Principal;

    fn client(id: u64, amounts: Amounts) -> (ClientKey, Amounts) {
        let (user, client_id) = (Principal::anonymous(), id.to_string().into());
        (ClientKey { user, client_id }, amounts)
    }

    #[test]
    fn recent_traffic_decides_and_the_rest_is_bounded() {
        let (mut busiest, start) = (BusiestClients::default(), Instant::now());
        let many = Vec::from_iter((0..5000).map(|id| client(id, [1000 + id; 3])));
        let top = busiest.update(many.iter(), start);
        assert!(top == many[4980..] && busiest.totals.len() == MAX_TRACKED);
        let top = busiest.update([client(4000, [0, 10, 0])].iter(), start + 10 * HALF_LIFE);
        assert!(top.len() == 21 && top[0] == client(4000, [5000, 5010, 5000]));
    }
}
