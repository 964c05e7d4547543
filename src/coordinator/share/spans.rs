//! The states of a share partition's offsets from its start to its end, as runs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::state::DeliveryState;
use crate::protocol::Offset;

/// A member, on one connection. Its locks end with that connection.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder {
    pub member: Arc<str>,
    pub connection: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Lock {
    pub holder: Holder,
    pub until_ms: i64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Span {
    /// The offset after its last.
    pub end: Offset,
    pub state: DeliveryState,
    pub deliveries: i16,
    /// Only an available record can be locked, which makes it acquired.
    pub lock: Option<Lock>,
}

impl Span {
    pub fn is_acquirable(&self) -> bool {
        self.state == DeliveryState::Available && self.lock.is_none()
    }
}

/// By first offset. They leave no gap between `start` and `end`.
#[derive(Debug)]
pub(super) struct Spans {
    by_first: BTreeMap<Offset, Span>,
    start: Offset,
    end: Offset,
}

impl Spans {
    pub fn starting_at(start: Offset) -> Self {
        Self {
            by_first: BTreeMap::new(),
            start,
            end: start,
        }
    }

    pub fn start(&self) -> Offset {
        self.start
    }

    pub fn end(&self) -> Offset {
        self.end
    }

    /// Adds offsets that have never been delivered, up to `end`.
    pub fn extend_to(&mut self, end: Offset) {
        if end > self.end {
            let (state, deliveries, lock) = (DeliveryState::Available, 0, None);
            (self.by_first).insert(
                self.end,
                Span {
                    end,
                    state,
                    deliveries,
                    lock,
                },
            );
            self.end = end;
        }
    }

    /// The spans that overlap `range`, each with the offsets that they share.
    pub fn within(&self, range: Range<Offset>) -> impl Iterator<Item = (Range<Offset>, &Span)> {
        let first = self.by_first.range(..=range.start).next_back();
        let from = first.map_or(range.start, |(first, _)| *first);
        (self.by_first.range(from..range.end.max(from)))
            .map(move |(first, span)| (range.start.max(*first)..range.end.min(span.end), span))
            .filter(|(shared, _)| !shared.is_empty())
    }

    /// Calls `change` with the spans of exactly these offsets, and joins those that end up alike.
    pub fn edit(&mut self, range: Range<Offset>, mut change: impl FnMut(Range<Offset>, &mut Span)) {
        if range.is_empty() {
            return;
        }
        self.split_at(range.start);
        self.split_at(range.end);
        let mut edges = smallvec::SmallVec::<[Offset; 8]>::new();
        for (first, span) in self.by_first.range_mut(range.clone()) {
            change(*first..span.end, span);
            edges.push(*first);
        }
        edges
            .into_iter()
            .chain([range.end])
            .for_each(|edge| self.join_at(edge));
    }

    fn split_at(&mut self, offset: Offset) {
        if let Some((_, span)) = self.by_first.range_mut(..offset).next_back()
            && span.end > offset
        {
            let rest = span.clone();
            span.end = offset;
            self.by_first.insert(offset, rest);
        }
    }

    fn join_at(&mut self, offset: Offset) {
        let mut pair = self.by_first.range_mut(..=offset).rev();
        if let (Some((first, after)), Some((_, before))) = (pair.next(), pair.next())
            && *first == offset
            && (before.state, before.deliveries, &before.lock)
                == (after.state, after.deliveries, &after.lock)
        {
            before.end = after.end;
            self.by_first.remove(&offset);
        }
    }

    /// Drops all offsets below `offset`, and the finished ones that follow.
    pub fn advance(&mut self, offset: Offset) {
        self.split_at(offset);
        (self.start, self.end) = (self.start.max(offset), self.end.max(offset));
        while let Some(first) = self.by_first.first_entry()
            && (*first.key() < offset || first.get().state.is_finished())
        {
            self.start = self.start.max(first.remove().end);
        }
    }
}
