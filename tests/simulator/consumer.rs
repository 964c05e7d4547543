//! Reads a partition, and now and then goes back to read some of it again.

use hayase::protocol::batch::Batches;
use hayase::protocol::{NodeId, Offset};

use crate::message::{Message, Party, Request};
use crate::node::{Node, find_leader};
use crate::oracle::{Checked, ensure};
use crate::progress::Step;
use crate::records;
use crate::sim::{Event, Sim, place_of};

pub struct Consumer {
    partition: usize,
    next: Offset,
    /// Whether `next` is the end of the last batch read, and not a place that was sought.
    follows_batch: bool,
}

impl Consumer {
    pub fn new(sim: &mut Sim, partition: usize) -> Self {
        let consumer = Self {
            partition,
            next: Offset(0),
            follows_batch: false,
        };
        consumer.set_alarm(sim, 100);
        consumer
    }

    fn set_alarm(&self, sim: &mut Sim, longest_ms: i64) {
        let at_ms = sim.within(longest_ms);
        sim.schedule(at_ms, Event::Alarm(Party::Consumer(self.partition), at_ms));
    }

    pub fn handle_alarm(&mut self, sim: &mut Sim, nodes: &[Node]) {
        let partition = self.partition;
        // Each jump takes a place in the cache for seconds, which would hold up the last scan.
        if sim.faults_are_over && sim.plan.tiering.is_some() {
            return;
        }
        if sim.rng.u8(..3) == 0 {
            self.next = (self.next + sim.rng.i64(-20..0)).max(Offset(0));
            self.follows_batch = false;
        }
        if let Some(leader) = find_leader(sim, nodes, partition) {
            let request = Request::Consume {
                partition,
                from: self.next,
            };
            let message = Message::Request(sim.new_id(), request.into());
            sim.send(Party::Consumer(partition), Party::Node(leader), message);
        }
        self.set_alarm(sim, 700);
    }

    /// Damage is sent as it is until it is found. As real consumers do, this one checks CRCs and that
    /// offsets follow each other, and fetches again from the first batch that fails.
    pub fn handle_records(
        &mut self,
        sim: &mut Sim,
        node: NodeId,
        from: Offset,
        bytes: &[u8],
    ) -> Checked {
        let may_be_damaged = sim.oracle.was_damaged[place_of(node)];
        let mut next = from;
        for batch in Batches::new(bytes) {
            let Ok(batch) = batch.and_then(|batch| batch.verify_checksum().map(|()| batch)) else {
                ensure!(
                    may_be_damaged,
                    Storage,
                    "n{node} sends a corrupt batch after {next}"
                );
                break;
            };
            let (base, is_first) = (
                batch.header.base_offset,
                next == from && !self.follows_batch,
            );
            if may_be_damaged && (base > next || base < next && !is_first) {
                break;
            }
            let mut entries = Vec::new();
            records::decode(&batch, next, |offset, entry| {
                entries.push((offset, entry.value))
            });
            for (offset, value) in entries {
                sim.progress.note(Step::Consumed);
                sim.oracle.partitions[self.partition].check_consumed(offset, value)?;
            }
            next = batch.header.last_offset() + 1;
            (self.next, self.follows_batch) = (next, true);
        }
        Ok(())
    }
}
