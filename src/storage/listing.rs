//! A parsed directory listing of a partition's folder.

use std::collections::BTreeMap;

use super::folder::{LOG, parse_file_name};
use super::lost;
use crate::protocol::Offset;
use crate::runtime::DirEntry;

/// The log start is recorded in the name of an empty file, so that retention can advance it on a
/// full disk.
pub(super) const START_PREFIX: &str = "log-start.";

fn parse_start_name(name: &str) -> Option<(Offset, i32)> {
    let (offset, partition) = parse_file_name(name.strip_prefix(START_PREFIX)?)?;
    Some((offset, partition.parse().ok()?))
}

pub(super) struct Listing {
    /// The sizes of the files that are named after an offset, by suffix and offset.
    pub sizes: BTreeMap<(String, Offset), u64>,
    /// The offset in the name of the `log-start` file.
    pub recorded_start: Option<Offset>,
    /// The partition index in the same name.
    pub recorded_partition: Option<i32>,
    pub has_lost_tail: bool,
}

impl Listing {
    pub fn new(entries: &[DirEntry]) -> Self {
        let sizes = entries.iter().filter_map(|entry| {
            let (offset, suffix) = parse_file_name(&entry.name)?;
            Some(((suffix.to_owned(), offset), entry.size_bytes))
        });
        let names = || entries.iter().map(|entry| entry.name.as_str());
        let start = names().filter_map(parse_start_name).max();
        Self {
            sizes: sizes.collect(),
            recorded_start: start.map(|(offset, _)| offset),
            recorded_partition: start.map(|(_, partition)| partition),
            has_lost_tail: names().any(|name| name == lost::LOST_TAIL_FILE),
        }
    }

    pub fn of(&self, suffix: &str) -> impl DoubleEndedIterator<Item = (Offset, u64)> + use<'_> {
        let all = (suffix.to_owned(), Offset(0))..=(suffix.to_owned(), Offset(i64::MAX));
        self.sizes.range(all).map(|(key, size)| (key.1, *size))
    }

    pub fn first_base(&self) -> Offset {
        self.of(LOG).next().map_or(Offset(0), |(base, _)| base)
    }

    pub fn size_bytes(&self, offset: Offset, suffix: &str) -> Option<u64> {
        self.sizes.get(&(suffix.to_owned(), offset)).copied()
    }
}
