//! Turning the start, the end or a time into an offset, with ListOffsets.

use std::time::{Duration, Instant};

use kafka_protocol::messages::ListOffsetsRequest;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};

use super::super::cluster::LinkId;
use super::super::wire::{EARLIEST, LATEST, ResponseFrame, text};
use super::{ConsumerEngine, ConsumerRequest, Routed, SlotState};
use crate::client::{Error, Position};

impl ConsumerEngine {
    /// Sends ListOffsets for the partitions in `routed` that need an offset. `routed` must be
    /// sorted by topic.
    pub(super) fn list_offsets(&mut self, link: LinkId, routed: &[Routed], now: Instant) {
        let (mut topics, mut asked_for) = (Vec::<ListOffsetsTopic>::new(), Vec::new());
        for &(index, epoch) in routed {
            let slot = &mut self.slots[index];
            let SlotState::ListingOffsets {
                target,
                end,
                asked: asked @ false,
                ..
            } = &mut slot.state
            else {
                continue;
            };
            let timestamp = match (*target, *end) {
                (Position::Start, _) => EARLIEST,
                // Negative times mean other things on the wire.
                (Position::Time(time_ms), Some(_)) => time_ms.max(0),
                _ => LATEST,
            };
            *asked = true;
            asked_for.push((index, slot.generation));
            let partition = ListOffsetsPartition::default()
                .with_partition_index(slot.partition)
                .with_current_leader_epoch(epoch)
                .with_timestamp(timestamp);
            let name = &self.cluster.topics[slot.topic].name;
            match topics.last_mut().filter(|last| last.name.as_str() == name) {
                Some(last) => last.partitions.push(partition),
                None => topics.push(
                    ListOffsetsTopic::default()
                        .with_name(text(name))
                        .with_partitions(vec![partition]),
                ),
            }
        }
        if !topics.is_empty() {
            self.sessions[link.0].lookups += 1;
            let request = ListOffsetsRequest::default()
                .with_replica_id((-1).into())
                .with_isolation_level(self.config.isolation_level.to_wire())
                .with_topics(topics);
            self.cluster.send(
                link,
                ConsumerRequest::ListOffsets(link, asked_for),
                Duration::ZERO,
                now,
                |_| request,
            );
        }
    }

    pub(super) fn on_offsets_listed(
        &mut self,
        link: LinkId,
        asked_for: &[(usize, u32)],
        reply: Result<ResponseFrame, Error>,
        now: Instant,
    ) {
        self.sessions[link.0].lookups -= 1;
        let answers = reply
            .and_then(ResponseFrame::decode::<ListOffsetsRequest>)
            .map(|reply| {
                let mut answers = foldhash::HashMap::default();
                for topic in &reply.topics {
                    let key = self.cluster.topics.find(&topic.name);
                    answers.extend(topic.partitions.iter().map(|answer| {
                        (
                            (key, answer.partition_index),
                            (answer.error_code, answer.offset),
                        )
                    }));
                }
                answers
            });
        for &(index, generation) in asked_for {
            let slot = &mut self.slots[index];
            let SlotState::ListingOffsets {
                target,
                end,
                asked,
                reset_from,
            } = &mut slot.state
            else {
                continue;
            };
            if slot.generation != generation {
                continue;
            }
            *asked = false;
            let offset = answers.as_ref().map_err(Error::clone).and_then(|answers| {
                let answer = answers.get(&(Some(slot.topic), slot.partition));
                let &(code, offset) =
                    answer.ok_or_else(|| Error::protocol("ListOffsets left the partition out"))?;
                Error::check(code, None).map(|()| offset)
            });
            match (offset, *target, *end) {
                (Err(error), ..) => self.back_off_or_stop(index, error, now),
                (Ok(offset), Position::Time(_), None) => *end = Some(offset),
                (Ok(offset), _, end) => {
                    let (to, reset_from) =
                        (end.filter(|_| offset < 0).unwrap_or(offset), *reset_from);
                    slot.seek(Position::Offset(to));
                    if let Some((from, cause)) = reset_from {
                        self.report_jump(index, from, to, cause);
                    }
                }
            }
        }
    }
}
