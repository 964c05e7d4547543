//! `hayase cluster describe`: the brokers, the controller, and the partitions that need attention.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use serde::Serialize;

use crate::cli::output::{Output, Stop, counted, ids, json, or_dash, table};
use crate::cli::progress::with_progress;
use crate::client::{Admin, Error, ErrorKind, PartitionInfo, TopicInfo};
use crate::escape::escaped;
use crate::tools::health::{DamagedReplica, Health};

/// How many rows of partitions or replicas are shown without `--all`.
const FIRST_ROWS: usize = 10;

#[derive(Serialize)]
struct Description {
    id: String,
    controller: Option<i32>,
    auto_rebalance: bool,
    brokers: Vec<BrokerSummary>,
    partitions: usize,
    leaderless: Vec<PartitionSummary>,
    /// Excludes the leaderless partitions.
    under_replicated: Vec<PartitionSummary>,
    damaged: Vec<DamagedReplica>,
    /// Live brokers that did not answer DescribeLogDirs.
    silent: Vec<i32>,
    /// The voters that are no brokers.
    dedicated_controllers: Vec<i32>,
    /// Those of them that the controller does not hear from.
    silent_controllers: Vec<i32>,
    /// Why `--check` fails.
    #[serde(skip)]
    problems: Vec<String>,
}

#[derive(Serialize)]
struct BrokerSummary {
    id: i32,
    host: String,
    port: u16,
    #[serde(skip)]
    address: String,
    rack: Option<String>,
    fenced: bool,
    drained: bool,
    /// Unknown without a controller.
    voter: Option<bool>,
    leaders: usize,
    replicas: usize,
}

#[derive(Serialize)]
struct PartitionSummary {
    topic: String,
    partition: i32,
    leader: Option<i32>,
    replicas: Vec<i32>,
    in_sync: Vec<i32>,
    /// Only for one without a leader.
    #[serde(skip_serializing_if = "Option::is_none")]
    waits_for: Option<Awaited>,
}

/// The brokers whose return gives a partition a leader without losing records.
#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
struct Awaited {
    brokers: Vec<i32>,
    /// Whether all must return, so that their logs can be compared. Otherwise any one is enough.
    needs_all: bool,
    /// They are live, and report that their logs are lost, damaged or offline.
    needs_repair: bool,
}

impl Awaited {
    fn in_words(&self) -> String {
        let brokers = match (self.brokers.len(), self.needs_all) {
            (1, _) => format!("broker {}", self.brokers[0]),
            (_, true) => format!("all of brokers {}", ids(&self.brokers)),
            (_, false) => format!("any of brokers {}", ids(&self.brokers)),
        };
        match self.needs_repair {
            true => format!("a repair on {brokers}"),
            false => brokers,
        }
    }
}

fn partitions_where(
    topics: &[TopicInfo],
    matches: fn(&PartitionInfo) -> bool,
) -> Vec<PartitionSummary> {
    let mut found = Vec::new();
    for topic in topics {
        let matching = topic.partitions.iter().filter(|it| matches(it));
        found.extend(matching.map(|each| PartitionSummary {
            topic: topic.name.clone(),
            partition: each.index,
            leader: each.leader,
            replicas: each.replicas.clone(),
            in_sync: each.in_sync.clone(),
            waits_for: None,
        }));
    }
    found
}

fn find_awaited(
    admin: &mut Admin,
    leaderless: &mut [PartitionSummary],
    brokers: &[BrokerSummary],
    damaged: &[DamagedReplica],
) -> Result<(), Error> {
    let topics = BTreeSet::from_iter(leaderless.iter().map(|it| it.topic.as_str()));
    let sets = match admin.eligible_leaders(&Vec::from_iter(topics)) {
        // Such a broker keeps the last leader in the ISR.
        Err(error) if error.kind() == ErrorKind::Unsupported => Vec::new(),
        sets => sets?,
    };
    let sets = BTreeMap::from_iter(
        sets.iter()
            .map(|it| ((it.partition.topic.as_str(), it.partition.partition), it)),
    );
    let is_down = |id: &i32| brokers.iter().all(|it| it.id != *id || it.fenced);
    for each in leaderless {
        let sets = sets.get(&(each.topic.as_str(), each.partition));
        let (eligible, last_known) =
            sets.map_or((&[][..], &[][..]), |it| (&it.eligible, &it.last_known));
        let complete = [&each.in_sync, eligible].concat();
        let needs_all = complete.is_empty();
        let mut awaited = match (needs_all, last_known) {
            (false, _) => complete,
            (true, []) => each.replicas.clone(),
            (true, last_known) => last_known.to_vec(),
        };
        let is_damaged = |id: &i32| {
            let replica = (each.topic.as_str(), each.partition, *id);
            (damaged.binary_search_by(|it| (&*it.topic, it.partition, it.broker).cmp(&replica)))
                .is_ok()
        };
        // If all are up, it waits for a log that is damaged or still loading.
        if awaited.iter().any(is_down) {
            awaited.retain(is_down);
        } else if needs_all && awaited.iter().any(is_damaged) {
            awaited.retain(is_damaged);
        }
        awaited.sort_unstable();
        each.waits_for = Some(Awaited {
            needs_repair: awaited.iter().all(is_damaged),
            brokers: awaited,
            needs_all,
        });
    }
    Ok(())
}

pub(super) fn run(
    admin: &mut Admin,
    check: bool,
    all: bool,
    out: &mut Output,
    as_json: bool,
) -> Result<(), Stop> {
    let description = with_progress("Asking the brokers", || Description::gather(admin))?;
    let printed = if as_json {
        json(out, &description)
    } else {
        description.print(if all { usize::MAX } else { FIRST_ROWS }, out)
    };
    if check && !description.problems.is_empty() {
        return Err(Stop::Failed(description.problems.join("; ")));
    }
    Ok(printed?)
}

impl Description {
    fn gather(admin: &mut Admin) -> Result<Self, Error> {
        let topics = admin.topics()?;
        let health = Health::assess(admin, &topics)?;
        let (dedicated_controllers, silent_controllers) = health.dedicated_controllers();
        let mut problems = health.problems();
        problems.extend(
            (health.damaged.first())
                .map(|it| format!("see {}-{} on broker {}", it.topic, it.partition, it.broker)),
        );
        let quorum = health.quorum?;
        let brokers = Vec::from_iter(health.cluster.brokers.into_iter().map(|broker| {
            let id = broker.info.id;
            BrokerSummary {
                id,
                address: broker.info.address(),
                host: broker.info.host,
                port: broker.info.port,
                rack: broker.info.rack,
                fenced: broker.is_fenced,
                drained: broker.is_drained,
                voter: quorum.as_ref().map(|quorum| quorum.voters.contains(&id)),
                leaders: health.counts[&id].leaders,
                replicas: health.counts[&id].replicas,
            }
        }));
        let mut leaderless = partitions_where(&topics, |it| it.leader.is_none());
        find_awaited(admin, &mut leaderless, &brokers, &health.damaged)?;
        Ok(Self {
            id: health.cluster.cluster_id,
            auto_rebalance: health.cluster.rebalances_by_itself,
            controller: quorum.map(|quorum| quorum.leader),
            brokers,
            partitions: topics.iter().map(|topic| topic.partitions.len()).sum(),
            leaderless,
            under_replicated: partitions_where(&topics, PartitionInfo::is_under_replicated),
            damaged: health.damaged,
            silent: health.silent,
            dedicated_controllers,
            silent_controllers,
            problems,
        })
    }

    fn print(&self, max_rows: usize, out: &mut Output) -> std::io::Result<()> {
        let id = escaped(&self.id);
        match self.controller {
            Some(controller) => writeln!(out, "Cluster {id}, controller {controller}\n")?,
            None => writeln!(
                out,
                "Cluster {id}, no controller: what follows may be out of date\n"
            )?,
        }
        let rows = self.brokers.iter().map(|broker| {
            let role = broker.voter.map(|is_voter| match is_voter {
                _ if self.controller == Some(broker.id) => "controller",
                true => "voter",
                false => "broker",
            });
            let state = match (broker.fenced, broker.drained) {
                (false, false) => "live",
                (false, true) => "drained",
                (true, false) => "fenced",
                (true, true) => "fenced,drained",
            };
            [
                broker.id.to_string(),
                broker.address.clone(),
                or_dash(broker.rack.as_ref()),
                or_dash(role),
                state.to_owned(),
                broker.leaders.to_string(),
                broker.replicas.to_string(),
            ]
        });
        let headings = [
            "BROKER", "ADDRESS", "RACK", "ROLE", "STATE", "LEADERS", "REPLICAS",
        ];
        table(out, headings, rows)?;
        for (what, nodes) in [
            ("Dedicated", &self.dedicated_controllers),
            ("Silent", &self.silent_controllers),
        ] {
            if !nodes.is_empty() {
                writeln!(out, "\n{what} controllers: {}", ids(nodes))?;
            }
        }
        if self.auto_rebalance {
            writeln!(out, "\nAutomatic rebalancing is on.")?;
        }
        let (leaderless, short) = (self.leaderless.len(), self.under_replicated.len());
        let partitions = counted(self.partitions, "partition");
        writeln!(
            out,
            "\n{partitions}: {leaderless} leaderless, {short} under-replicated"
        )?;
        if leaderless + short > 0 {
            self.print_causes(out)?;
            self.print_unhealthy(max_rows, out)?;
        }
        if !self.damaged.is_empty() {
            writeln!(
                out,
                "\nDamaged or offline replicas, for which the brokers' logs say why:\n"
            )?;
            let row = |it: &DamagedReplica| {
                [
                    it.topic.clone(),
                    it.partition.to_string(),
                    it.broker.to_string(),
                ]
            };
            table(
                out,
                ["TOPIC", "PARTITION", "BROKER"],
                self.damaged.iter().take(max_rows).map(row),
            )?;
            print_rest(self.damaged.len(), max_rows, out)?;
        }
        if !self.silent.is_empty() {
            writeln!(
                out,
                "\nNo word on the logs of these brokers: {}",
                ids(&self.silent)
            )?;
        }
        Ok(())
    }

    /// One line for each set of brokers that partitions wait for, and for each broker that is behind.
    fn print_causes(&self, out: &mut Output) -> std::io::Result<()> {
        let (mut waiting, mut behind) = (BTreeMap::new(), BTreeMap::new());
        for awaited in self
            .leaderless
            .iter()
            .filter_map(|it| it.waits_for.as_ref())
        {
            *waiting.entry(awaited).or_insert(0) += 1;
        }
        for each in &self.under_replicated {
            for id in each.replicas.iter().filter(|id| !each.in_sync.contains(id)) {
                *behind.entry(id).or_insert(0) += 1;
            }
        }
        for (awaited, count) in &waiting {
            writeln!(
                out,
                "  {count} leaderless, waiting for {}",
                awaited.in_words()
            )?;
        }
        for (id, count) in behind {
            writeln!(out, "  {count} under-replicated, without broker {id}")?;
        }
        if waiting.keys().any(|it| it.needs_repair) {
            writeln!(
                out,
                "\nA repair is needed where the broker is live, but its copy is lost, damaged or on an offline disk.\n\
                 Bring the disk or the files back, accept the loss with `hayase repair`, or delete the topic."
            )?;
        }
        Ok(())
    }

    fn print_unhealthy(&self, max_rows: usize, out: &mut Output) -> std::io::Result<()> {
        writeln!(out)?;
        let unhealthy = self.leaderless.iter().chain(&self.under_replicated);
        let rows = unhealthy.take(max_rows).map(|each| {
            [
                each.topic.clone(),
                each.partition.to_string(),
                or_dash(each.leader),
                ids(&each.replicas),
                ids(&each.in_sync),
                or_dash(each.waits_for.as_ref().map(Awaited::in_words)),
            ]
        });
        let headings = [
            "TOPIC",
            "PARTITION",
            "LEADER",
            "REPLICAS",
            "IN-SYNC",
            "WAITS-FOR",
        ];
        table(out, headings, rows)?;
        print_rest(
            self.leaderless.len() + self.under_replicated.len(),
            max_rows,
            out,
        )
    }
}

fn print_rest(rows: usize, max_rows: usize, out: &mut Output) -> std::io::Result<()> {
    match rows.saturating_sub(max_rows) {
        0 => Ok(()),
        rest => writeln!(out, "and {rest} more, which --all lists"),
    }
}
