//! One page of a topic's records, forwards or backwards, with or without a search. Its time and
//! size are bounded, and it says where the next page starts.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::{Value, json};

use super::input::{parse_offset, search_filter, short};
use super::record::Excerpt;
use crate::client::{Admin, Position, Record, TopicPartition};
use crate::console::error::ApiError;
use crate::console::user::User;
use crate::tools::filter::RecordFilter;
use crate::tools::names::select_partitions;
use crate::tools::range::{Polled, RangeReader, Selection, last_matches};
use crate::tools::values::{counted, parse_time};

const DEFAULT_RECORDS: usize = 50;
const MAX_RECORDS: usize = 500;
const TIME_BUDGET: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScanRequest {
    #[serde(deserialize_with = "short")]
    topic: String,
    partition: Option<i32>,
    mode: Mode,
    /// The offset or the time, as it was typed.
    from: Option<String>,
    search: Option<String>,
    limit: Option<usize>,
    /// From the reply for the page before.
    resume: Option<BTreeMap<i32, String>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Newest,
    Oldest,
    Offset,
    Time,
}

pub fn page(user: &User, request: &ScanRequest) -> Result<Value, ApiError> {
    let limit = request.limit.unwrap_or(DEFAULT_RECORDS);
    if !(1..=MAX_RECORDS).contains(&limit) {
        let why = format!("a page has 1 to {MAX_RECORDS} records");
        return Err(ApiError::invalid(why));
    }
    let filter = search_filter(request.search.as_deref())?;
    user.with_admin(|admin| {
        let topic = &request.topic;
        let wanted = select_partitions(
            admin,
            std::slice::from_ref(topic),
            request.partition.as_slice(),
        )?;
        let (partitions, mut logs): (Vec<_>, Vec<_>) =
            (admin.log_ranges(&wanted.iter().collect())?.into_iter()).unzip();
        if logs.is_empty() {
            return Err(ApiError::unreachable(format!(
                "no leader of {topic} answers"
            )));
        }
        request.narrow(admin, &partitions, &mut logs)?;
        let selection = Selection {
            filter,
            ..Selection::all_of(partitions)
        };
        let mut page = match request.mode {
            Mode::Newest => read_newest(admin, &selection, &logs, limit)?,
            _ => read_oldest(admin, &selection, &logs, limit)?,
        };
        if let missing @ 1.. = wanted.len() - logs.len() {
            let missing = counted(missing, "partition");
            page.notes.push(format!(
                "This leaves out {missing} whose leader does not answer."
            ));
        }
        // A partition whose leader does not answer keeps its place for the next page.
        for (&number, bound) in request.resume.iter().flatten() {
            let read = selection
                .partitions
                .binary_search_by_key(&number, |it| it.partition);
            if read.is_err() {
                page.resume.insert(number, parse_offset(bound)?);
            }
        }
        Ok(page.into_json(request.mode))
    })
}

impl ScanRequest {
    /// Cuts each log down to the offsets that this page and the following ones cover.
    fn narrow(
        &self,
        admin: &mut Admin,
        partitions: &[TopicPartition],
        logs: &mut [Range<i64>],
    ) -> Result<(), ApiError> {
        let from = self.from.as_deref().unwrap_or_default();
        let is_backwards = self.mode == Mode::Newest;
        let bounds = match (&self.resume, self.mode) {
            (Some(resume), _) => {
                let finished = if is_backwards { 0 } else { i64::MAX };
                let bound = |it: &TopicPartition| {
                    (resume.get(&it.partition)).map_or(Ok(finished), |text| parse_offset(text))
                };
                partitions.iter().map(bound).collect::<Result<_, _>>()?
            }
            (None, Mode::Newest | Mode::Oldest) => Vec::new(),
            (None, Mode::Offset) => vec![parse_offset(from)?; logs.len()],
            (None, Mode::Time) => {
                let time_ms = parse_time(from).map_err(ApiError::invalid)?;
                admin.offsets(partitions, Position::Time(time_ms))?
            }
        };
        for (log, bound) in logs.iter_mut().zip(bounds) {
            let bound = bound.min(log.end).max(log.start);
            *log = if is_backwards {
                log.start..bound
            } else {
                bound..log.end
            };
        }
        Ok(())
    }
}

#[derive(Default)]
struct Page {
    /// By partition, in the order of their offsets.
    found: BTreeMap<i32, Vec<Found>>,
    scanned: u64,
    resume: BTreeMap<i32, i64>,
    notes: Vec<String>,
}

struct Found {
    /// The highest timestamp of its partition so far. Sorting by it keeps a partition's order.
    time_ms: i64,
    offset: i64,
    excerpt: Value,
}

impl Page {
    fn push(&mut self, record: &Record<'_>) {
        let found = self.found.entry(record.partition()).or_default();
        found.push(Found {
            time_ms: (record.timestamp_ms()).max(found.last().map_or(i64::MIN, |it| it.time_ms)),
            offset: record.offset(),
            excerpt: Excerpt::IN_LIST.of(record),
        });
    }

    fn len(&self) -> usize {
        self.found.values().map(Vec::len).sum()
    }

    /// Returns its partition and offset.
    fn remove_newest(&mut self) -> Option<(i32, i64)> {
        self.found.retain(|_, found| !found.is_empty());
        let newest = |(_, found): &(_, &mut Vec<Found>)| found.last().map(|it| it.time_ms);
        let (&partition, found) = self.found.iter_mut().max_by_key(newest)?;
        Some((partition, found.pop()?.offset))
    }

    fn into_json(self, mode: Mode) -> Value {
        let mut found = Vec::from_iter(self.found.into_values().flatten());
        found.sort_by_key(|it| it.time_ms);
        if mode == Mode::Newest {
            found.reverse();
        }
        let resume = (self.resume.iter()).map(|(partition, it)| (partition, it.to_string()));
        json!({
            "records": Vec::from_iter(found.into_iter().map(|it| it.excerpt)),
            "scanned": self.scanned,
            "resume": Some(BTreeMap::from_iter(resume)).filter(|it| !it.is_empty()),
            "notes": self.notes,
        })
    }
}

fn out_of_time() -> String {
    let seconds = TIME_BUDGET.as_secs();
    format!("Reading stopped after {seconds} seconds, before all records were read.")
}

fn read_newest(
    admin: &Admin,
    selection: &Selection,
    logs: &[Range<i64>],
    limit: usize,
) -> Result<Page, ApiError> {
    let (mut page, deadline) = (Page::default(), Instant::now() + TIME_BUDGET);
    let last = last_matches(admin, selection, logs, limit as u64, &mut |_| {
        Instant::now() < deadline
    })?;
    page.notes
        .extend((Instant::now() >= deadline).then(out_of_time));
    for ((each, log), last) in selection.partitions.iter().zip(logs).zip(&last) {
        page.scanned += (log.end - last.searched_from) as u64;
        if last.searched_from > log.start {
            page.resume.insert(each.partition, last.searched_from);
        }
    }
    let ranges = Vec::from_iter(last.into_iter().map(|it| it.offsets));
    let timeout = admin.connection().request_timeout;
    RangeReader::over(admin, selection, &ranges)?.scan(timeout, |record| {
        record.inspect(|record| page.push(record));
        true
    })?;
    Ok(page)
}

/// Reads all partitions at once. Whenever the page overflows, the partition with the newest record
/// gives that up and is read no further.
fn read_oldest(
    admin: &Admin,
    selection: &Selection,
    logs: &[Range<i64>],
    limit: usize,
) -> Result<Page, ApiError> {
    // The offsets of the records that do not match are needed too, to resume after them.
    let unfiltered = Selection {
        filter: RecordFilter::default(),
        ..selection.clone()
    };
    let mut reader = RangeReader::over(admin, &unfiltered, logs)?;
    let numbers = selection.partitions.iter().map(|it| it.partition);
    let mut unread = BTreeMap::from_iter(numbers.zip(logs.iter().cloned()));
    let (mut page, deadline) = (Page::default(), Instant::now() + TIME_BUDGET);
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        let record = match reader.poll(left)? {
            Polled::Record(record) => record,
            Polled::Skipped | Polled::Idle => continue,
            Polled::Ended => return Ok(page),
        };
        page.scanned += 1;
        (unread.entry(record.partition())).and_modify(|it| it.start = record.offset() + 1);
        if !selection.filter.matches(&record) {
            continue;
        }
        page.push(&record);
        if page.len() > limit
            && let Some((partition, offset)) = page.remove_newest()
        {
            reader.leave(&selection.partitions[0].topic, partition);
            unread.remove(&partition);
            page.resume.insert(partition, offset);
            page.scanned -= 1;
        }
    }
    let unfinished = unread.into_iter().filter(|(_, range)| !range.is_empty());
    (page.resume).extend(unfinished.map(|(partition, range)| (partition, range.start)));
    let obstacle = reader.obstacle().map(|error| error.to_string());
    page.notes
        .extend([out_of_time()].into_iter().chain(obstacle));
    Ok(page)
}
