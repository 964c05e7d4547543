//! `hayase transaction`: seeing transactions, and ending those that hold consumers up.

use std::collections::BTreeSet;
use std::io::Write;

use serde_json::{Value, json};

use super::Failure;
use super::options::AdminArgs;
use super::output::{Output, PlanReport, Stop, counted, json, or_dash, print_note, table};
use super::progress::with_progress;
use crate::client::{ActiveProducer, Admin, Error, TopicPartition, TransactionInfo};
use crate::escape::escaped;
use crate::metadata::TRANSACTIONS_TOPIC;
use crate::runtime::now_ms;
use crate::tools::names::{select_partitions, with_nearest};
use crate::tools::values::{format_duration, format_time};

pub(super) const EXAMPLES: &str = "\
Examples:
  hayase transaction list --open
  hayase transaction describe billing-1
  hayase transaction abort billing-1 --execute
  hayase transaction find-hanging
  hayase transaction abort --topic orders --partition 0 --start-offset 1200 --execute";

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// List the transactional ids, and the state of each one's last transaction
    #[command(after_help = "Example:\n  hayase transaction list --open")]
    List {
        /// Only those with a transaction that has not ended
        #[arg(long)]
        open: bool,
    },
    /// Show a transactional id's producer, and the partitions of its open transaction
    #[command(after_help = "Example:\n  hayase transaction describe billing-1")]
    Describe {
        /// The transactional id
        id: String,
    },
    /// Show the producers that a topic's partitions remember, and their open transactions
    #[command(after_help = "Example:\n  hayase transaction producers orders -p 0")]
    Producers {
        /// The topic's name
        topic: String,
        /// Only these partitions, separated by commas
        #[arg(short, long, value_name = "N", value_delimiter = ',')]
        partition: Vec<i32>,
    },
    /// Find transactions that are open in a partition, and that no coordinator will end
    #[command(after_help = "Example:\n  hayase transaction find-hanging --topic orders")]
    FindHanging {
        /// Only in this topic (repeatable)
        #[arg(short, long)]
        topic: Vec<String>,
    },
    /// Abort an id's open transaction and fence its producer, or abort a hanging transaction.
    /// Without --execute, only show it
    #[command(after_help = "Example:\n  hayase transaction abort billing-1 --execute")]
    Abort(Abort),
}

#[derive(clap::Args)]
pub(super) struct Abort {
    /// The transactional id
    #[arg(required_unless_present = "topic", conflicts_with_all = ["topic", "partition", "start_offset"])]
    id: Option<String>,
    /// The topic of a hanging transaction
    #[arg(short, long, requires_all = ["partition", "start_offset"])]
    topic: Option<String>,
    /// Its partition
    #[arg(short, long, value_name = "N")]
    partition: Option<i32>,
    /// Its first offset, as find-hanging shows it
    #[arg(long, value_name = "N")]
    start_offset: Option<i64>,
    /// Carry it out
    #[arg(long)]
    execute: bool,
}

pub(super) fn run(args: AdminArgs<Action>) -> Result<(), Failure> {
    args.run(|action, admin, out, as_json| match action {
        Action::List { open } => list(admin, open, out, as_json),
        Action::Describe { id } => match (find(admin, &id)?, as_json) {
            (found, true) => Ok(json(out, &transaction_json(&found))?),
            (found, false) => Ok(print_transaction(&found, out)?),
        },
        Action::Producers { topic, partition } => {
            let partitions = select_partitions(admin, &[topic], &partition)?;
            report_producers(&producers(admin, &partitions)?, out, as_json)
        }
        Action::FindHanging { topic } => {
            let hanging = with_progress("Searching", || find_hanging(admin, &topic))?;
            match hanging.is_empty() && !as_json {
                true => Ok(writeln!(out, "No transaction is hanging.")?),
                false => report_producers(&hanging, out, as_json),
            }
        }
        Action::Abort(abort) => match &abort.id {
            Some(id) => abort.by_id(id, admin, out, as_json),
            None => abort.hanging(admin, out, as_json),
        },
    })
}

fn find(admin: &mut Admin, id: &str) -> Result<TransactionInfo, Error> {
    (admin.transaction(id)).map_err(|error| with_nearest(admin, id, error))
}

fn open_for(each: &TransactionInfo) -> Option<String> {
    let started_ms = each.started_ms.filter(|_| each.is_open())?;
    Some(format_duration((now_ms() - started_ms).max(0) as u64))
}

fn transaction_json(each: &TransactionInfo) -> Value {
    let partitions =
        (each.partitions.iter()).map(|it| json!({ "topic": it.topic, "partition": it.partition }));
    json!({
        "id": each.id,
        "state": each.state,
        "producer_id": each.producer_id,
        "producer_epoch": each.producer_epoch,
        "timeout_ms": each.timeout_ms,
        "start_time_ms": each.started_ms,
        "partitions": Vec::from_iter(partitions),
    })
}

fn list(admin: &mut Admin, only_open: bool, out: &mut Output, as_json: bool) -> Result<(), Stop> {
    let mut all = with_progress("Listing transactions", || admin.transactions(&[]))?;
    all.retain(|it| !only_open || it.is_open());
    if as_json {
        return Ok(json(
            out,
            &Vec::from_iter(all.iter().map(transaction_json)),
        )?);
    }
    let rows = all.iter().map(|each| {
        [
            each.id.clone(),
            each.state.clone(),
            each.producer_id.to_string(),
            or_dash(open_for(each)),
            each.partitions.len().to_string(),
        ]
    });
    Ok(table(
        out,
        [
            "TRANSACTIONAL-ID",
            "STATE",
            "PRODUCER",
            "OPEN-FOR",
            "PARTITIONS",
        ],
        rows,
    )?)
}

fn print_transaction(each: &TransactionInfo, out: &mut Output) -> std::io::Result<()> {
    let age = open_for(each).map_or(String::new(), |age| format!(" for {age}"));
    writeln!(
        out,
        "Transactional id {}: {}{age}, producer {}, epoch {}, timeout {}",
        escaped(&each.id),
        escaped(&each.state),
        each.producer_id,
        each.producer_epoch,
        format_duration(each.timeout_ms.max(0) as u64),
    )?;
    if each.partitions.is_empty() {
        return Ok(());
    }
    writeln!(out)?;
    let rows = (each.partitions.iter()).map(|it| [it.topic.clone(), it.partition.to_string()]);
    table(out, ["TOPIC", "PARTITION"], rows)
}

fn producer_json(each: &ActiveProducer) -> Value {
    json!({
        "topic": each.partition.topic,
        "partition": each.partition.partition,
        "producer_id": each.id,
        "producer_epoch": each.epoch,
        "last_sequence": each.last_sequence,
        "last_timestamp_ms": each.last_timestamp_ms,
        "start_offset": each.transaction_start,
    })
}

fn print_producers(producers: &[ActiveProducer], out: &mut Output) -> std::io::Result<()> {
    let rows = producers.iter().map(|each| {
        [
            each.partition.topic.clone(),
            each.partition.partition.to_string(),
            each.id.to_string(),
            each.epoch.to_string(),
            each.last_sequence.to_string(),
            format_time(each.last_timestamp_ms),
            or_dash(each.transaction_start),
        ]
    });
    let headings = [
        "TOPIC",
        "PARTITION",
        "PRODUCER",
        "EPOCH",
        "SEQUENCE",
        "LAST-WRITE",
        "START-OFFSET",
    ];
    table(out, headings, rows)
}

fn report_producers(
    producers: &[ActiveProducer],
    out: &mut Output,
    as_json: bool,
) -> Result<(), Stop> {
    Ok(match as_json {
        true => json(out, &Vec::from_iter(producers.iter().map(producer_json))),
        false => print_producers(producers, out),
    }?)
}

fn producers(
    admin: &mut Admin,
    partitions: &[TopicPartition],
) -> Result<Vec<ActiveProducer>, Error> {
    let (producers, leaderless) = admin.producers(partitions)?;
    if leaderless > 0 {
        let leaderless = counted(leaderless, "partition");
        print_note(format_args!(
            "warning: {leaderless} without a leader could not be asked"
        ));
    }
    Ok(producers)
}

fn find_hanging(admin: &mut Admin, topics: &[String]) -> Result<Vec<ActiveProducer>, Stop> {
    let topics = match topics {
        [] => Vec::from_iter(admin.topics()?.into_iter().map(|topic| topic.name)),
        named => named.to_vec(),
    };
    let partitions = select_partitions(admin, &topics, &[])?;
    let mut open = producers(admin, &partitions)?;
    open.retain(|it| it.transaction_start.is_some());
    if open.is_empty() {
        return Ok(open);
    }
    let known = coordinated(admin, &open)?;
    open.retain(|each| owner(&known, each).is_none());
    still_open(admin, open)
}

/// A transaction that has ended while its coordinator was asked also seems to hang. This leaves those
/// out, by asking their partitions again.
fn still_open(
    admin: &mut Admin,
    mut open: Vec<ActiveProducer>,
) -> Result<Vec<ActiveProducer>, Stop> {
    let suspects = BTreeSet::from_iter(open.iter().map(|it| it.partition.clone()));
    let (still, _) = admin.producers(&Vec::from_iter(suspects))?;
    let identity = |it: &ActiveProducer| (it.partition.clone(), it.id, it.transaction_start);
    let still = BTreeSet::from_iter(still.iter().map(identity));
    open.retain(|it| still.contains(&identity(it)));
    Ok(open)
}

/// What the coordinators know of `producers`, ordered by producer id.
fn coordinated(
    admin: &mut Admin,
    producers: &[ActiveProducer],
) -> Result<Vec<TransactionInfo>, Stop> {
    if let Some(down) = admin.leaderless_partition(TRANSACTIONS_TOPIC)? {
        return Err(Stop::Failed(format!(
            "{down} has no leader, so its transactions would all seem to hang"
        )));
    }
    let ids = BTreeSet::from_iter(producers.iter().map(|it| it.id));
    let mut known = admin.transactions(&Vec::from_iter(ids))?;
    known.sort_by_key(|it| it.producer_id);
    Ok(known)
}

/// The transaction whose coordinator still owes the producer's partition a marker.
fn owner<'a>(
    known: &'a [TransactionInfo],
    producer: &ActiveProducer,
) -> Option<&'a TransactionInfo> {
    let found = &known[known
        .binary_search_by_key(&producer.id, |it| it.producer_id)
        .ok()?];
    found
        .partitions
        .binary_search(&producer.partition)
        .ok()
        .map(|_| found)
}

impl Abort {
    fn report(&self, json: Option<Value>, done: &str) -> PlanReport<'static> {
        PlanReport {
            execute: self.execute,
            flags: "--execute",
            json,
            done: done.to_owned(),
        }
    }

    fn by_id(
        &self,
        id: &str,
        admin: &mut Admin,
        out: &mut Output,
        as_json: bool,
    ) -> Result<(), Stop> {
        let found = find(admin, id)?;
        if found.state != "Ongoing" {
            let state = &found.state;
            return Err(Stop::Failed(format!(
                "transactional id {id} has no transaction to abort: its state is {state}"
            )));
        }
        let done = "Aborted the transaction, and fenced its producer.";
        self.report(as_json.then(|| transaction_json(&found)), done)
            .run(
                out,
                |out| print_transaction(&found, out),
                || Ok(admin.fence_producer(&found)?),
            )
    }

    fn hanging(&self, admin: &mut Admin, out: &mut Output, as_json: bool) -> Result<(), Stop> {
        let partitions =
            select_partitions(admin, self.topic.as_slice(), self.partition.as_slice())?;
        let mut found = producers(admin, &partitions)?;
        found.retain(|it| it.transaction_start == self.start_offset);
        let Some(producer) = found.first() else {
            return Err(Stop::Failed(format!(
                "no open transaction starts at that offset of {}; see `hayase transaction find-hanging`",
                partitions[0]
            )));
        };
        // Aborted in one partition only, it could still be committed in its others.
        if let Some(owner) = owner(&coordinated(admin, &found)?, producer) {
            return Err(Stop::Failed(format!(
                "that transaction is not hanging: its coordinator knows it; abort it by its id, {}",
                owner.id
            )));
        }
        if still_open(admin, found.clone())?.is_empty() {
            return Err(Stop::Failed("that transaction has just ended".into()));
        }
        self.report(
            as_json.then(|| producer_json(producer)),
            "Aborted the transaction.",
        )
        .run(
            out,
            |out| print_producers(&found, out),
            || Ok(admin.write_abort_marker(producer)?),
        )
    }
}
