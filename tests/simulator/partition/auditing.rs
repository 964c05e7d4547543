//! Shows the ledger what a `read_committed` consumer, or one that fetches offsets, would get.

use hayase::coordinator::group::OffsetQuery;
use hayase::coordinator::transaction::TransactionState;
use hayase::protocol::batch::{Batches, Marker};
use hayase::protocol::{ErrorCode, Offset};
use hayase::runtime::DiskFile;
use kafka_protocol::messages::TopicName;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopics;

use super::hosting::Machine;
use super::{Partition, stored};
use crate::coordinators::{Catalogue, DATA, GROUP, NOTES, Sight, TRANSACTIONS};
use crate::env::Env;
use crate::oracle::{Checked, Violation};
use crate::records::{self, Value};

impl Partition {
    /// Whether no transaction is open here, as far as this replica knows.
    pub fn is_settled(&self, env: &Env) -> bool {
        let machine = self.desk.as_ref().and_then(|desk| desk.machine.as_ref());
        self.log.last_stable_offset(self.replica.high_watermark()) == self.log_end()
            && match machine {
                None => self.desk.is_none() || self.index < TRANSACTIONS,
                Some(Machine::Groups(_)) => !self.sights(env).contains(&Sight::Pending),
                Some(Machine::Transactions(coordinator)) => coordinator.list().all(|(_, it)| {
                    matches!(
                        it.state,
                        TransactionState::Empty
                            | TransactionState::CompleteCommit
                            | TransactionState::CompleteAbort
                    )
                }),
            }
    }

    /// A deposed leader may show less than is committed, but never more.
    pub fn audit(&self, env: &mut Env) -> Checked {
        let is_current = self.is_current(env);
        if DATA.contains(&self.index) {
            let is_settled = (is_current || env.is_at_rest) && self.is_settled(env);
            (env.oracle.ledger).check_records(self.index, &self.read_committed()?, is_settled)
        } else if is_current {
            let sights = self.sights(env);
            env.oracle.ledger.check_offsets(&sights)
        } else {
            Ok(())
        }
    }

    /// Filters as clients do, by the list of aborted transactions that comes with each fetch.
    fn read_committed(&self) -> Result<Vec<Value>, Violation> {
        let stable = self.log.last_stable_offset(self.replica.high_watermark());
        let (mut next, mut shown) = (Offset(0), Vec::new());
        while let Some((range, aborted)) = stored(self.log.read_committed(next..stable, 700, true))?
        {
            let bytes = stored(range.file.read_at(range.position, range.length))?;
            let (mut aborted, mut hidden) = (aborted.into_iter().peekable(), Vec::new());
            for batch in Batches::new(&bytes).map(Result::unwrap) {
                let (id, offset) = (batch.header.producer_id, batch.header.base_offset);
                while let Some(begun) = aborted.next_if(|it| it.first_offset <= offset) {
                    hidden.push(begun.producer_id);
                }
                match Marker::read(&batch) {
                    Some(marker) => hidden.retain(|it| marker.commit || *it != id),
                    None if hidden.contains(&id) => {}
                    None => records::decode(batch.bytes(), next, |_, it| shown.push(it.value)),
                }
                next = batch.header.last_offset() + 1;
            }
        }
        Ok(shown)
    }

    /// None unless the group's coordinator is here.
    fn sights(&self, env: &Env) -> Vec<Sight> {
        let Some(Machine::Groups(groups)) = self.desk.as_ref().and_then(|it| it.machine.as_ref())
        else {
            return Vec::new();
        };
        let notes = OffsetFetchRequestTopics::default()
            .with_name(TopicName(NOTES.0.into()))
            .with_partition_indexes((0..env.oracle.ledger.count() as i32).collect());
        let fetch = OffsetQuery {
            topics: Some([notes].into()),
            member_id: None,
            member_epoch: -1,
            require_stable: true,
        };
        let topics = groups.fetch_offsets(&GROUP, &fetch, &Catalogue).unwrap();
        let offsets = topics.iter().flat_map(|topic| &topic.partitions);
        let sights = offsets.map(|it| match ErrorCode::try_from_code(it.error_code) {
            Some(ErrorCode::UnstableOffsetCommit) => Sight::Pending,
            None if it.committed_offset == i64::from(it.partition_index) => Sight::Present,
            _ => Sight::Absent,
        });
        sights.collect()
    }
}
