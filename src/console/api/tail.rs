//! A live tail: a thread that follows a topic, and sends the page what it can show.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc::{Receiver, Sender, channel};

use super::input::{search_filter, short};
use super::record::Excerpt;
use crate::client::{Error, Position};
use crate::console::error::ApiError;
use crate::console::sessions::Session;
use crate::runtime::now_ms;
use crate::tools::names::select_partitions;
use crate::tools::range::{Polled, RangeReader, Selection};

const UPDATE_INTERVAL: Duration = Duration::from_millis(250);
/// Further matches of one interval are only counted.
const MAX_RECORDS_PER_UPDATE: usize = 50;

#[derive(Deserialize)]
pub struct TailQuery {
    #[serde(deserialize_with = "short")]
    topic: String,
    partition: Option<i32>,
    search: Option<String>,
}

struct Tail {
    reader: RangeReader,
    scanned: u64,
    omitted: u64,
}

/// Every record that is written after this returns is in the tail. It ends when the receiver is
/// dropped, or the session ends.
pub fn start(session: &Arc<Session>, query: TailQuery) -> Result<Receiver<Value>, ApiError> {
    let permit = session.user.tail_permit()?;
    let filter = search_filter(query.search.as_deref())?;
    let tail = session.user.with_admin(|admin| {
        let partitions = select_partitions(admin, &[query.topic], query.partition.as_slice())?;
        let (started_ms, logs) = (now_ms(), admin.log_ranges(&partitions.iter().collect())?);
        // A partition without a leader may get records before its end can be looked up.
        let start = |it: &_| {
            (logs.get(it)).map_or(Position::Time(started_ms), |log| Position::Offset(log.end))
        };
        let selection = Selection {
            filter,
            ..Selection::all_of(partitions)
        };
        Ok(Tail {
            reader: RangeReader::follow(admin, &selection, start)?,
            scanned: 0,
            omitted: 0,
        })
    })?;
    let ((sender, receiver), session) = (channel(1), Arc::downgrade(session));
    let thread = std::thread::Builder::new().name("hayase-tail".into());
    let spawned = thread.spawn(move || {
        tail.run(&sender, &session);
        drop(permit);
    });
    spawned.map(|_| receiver).map_err(ApiError::busy)
}

impl Tail {
    fn run(mut self, sender: &Sender<Value>, session: &Weak<Session>) {
        let mut records = Vec::new();
        let mut failure = None;
        while session.strong_count() > 0 {
            let obstacle = failure.clone().or_else(|| self.reader.obstacle());
            let update = json!({
                "records": std::mem::take(&mut records),
                "scanned": self.scanned,
                "omitted": self.omitted,
                "obstacle": obstacle.map(|error| error.to_string()),
            });
            if sender.blocking_send(update).is_err() || failure.is_some() {
                return;
            }
            failure = self.gather(&mut records).err();
        }
    }

    fn gather(&mut self, records: &mut Vec<Value>) -> Result<(), Error> {
        let deadline = Instant::now() + UPDATE_INTERVAL;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            match self.reader.poll(left)? {
                Polled::Record(_) if records.len() == MAX_RECORDS_PER_UPDATE => self.omitted += 1,
                Polled::Record(record) => records.push(Excerpt::IN_LIST.of(&record)),
                Polled::Skipped => {}
                Polled::Idle | Polled::Ended => continue,
            }
            self.scanned += 1;
        }
        Ok(())
    }
}
