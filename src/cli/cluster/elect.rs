//! `hayase cluster elect`: preferred and unclean leader elections.

use serde_json::json;

use crate::cli::output::{Output, PlanReport, Stop, counted, ids, or_dash, print_note, table};
use crate::cli::progress::with_progress;
use crate::client::{Admin, Election, PartitionInfo, TopicPartition};
use crate::tools::names::select_partitions;

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// Only this topic (repeatable)
    #[arg(short, long)]
    topic: Vec<String>,
    /// Only these partitions of the topics, separated by commas
    #[arg(
        short,
        long,
        value_name = "N",
        value_delimiter = ',',
        requires = "topic"
    )]
    partition: Vec<i32>,
    /// Give each leaderless partition a live replica as its leader, and lose the records that only
    /// the absent replicas have
    #[arg(long)]
    unclean: bool,
    /// Carry the plan out
    #[arg(long)]
    execute: bool,
}

struct Planned {
    partition: TopicPartition,
    leader: Option<i32>,
    /// The controller picks one of them.
    candidates: Vec<i32>,
}

impl Args {
    pub(super) fn run(
        self,
        admin: &mut Admin,
        out: &mut Output,
        as_json: bool,
    ) -> Result<(), Stop> {
        let plan = self.plan(admin)?;
        let entries = plan.iter().map(|each| {
            json!({ "topic": each.partition.topic, "partition": each.partition.partition, "leader": each.leader, "candidates": each.candidates })
        });
        let report = PlanReport {
            execute: self.execute,
            flags: "--execute",
            json: as_json
                .then(|| json!({ "unclean": self.unclean, "partitions": Vec::from_iter(entries) })),
            done: format!("Elected {}.", counted(plan.len(), "leader")),
        };
        if plan.is_empty() {
            return report.close(out, "There is no leader to elect.");
        }
        if self.unclean {
            print_note(
                "warning: an unclean election loses the records that only the absent replicas have",
            );
        }
        let rows = plan.iter().map(|each| {
            let TopicPartition { topic, partition } = &each.partition;
            [
                topic.clone(),
                partition.to_string(),
                or_dash(each.leader),
                ids(&each.candidates),
            ]
        });
        let election = if self.unclean {
            Election::Unclean
        } else {
            Election::Preferred
        };
        let partitions = Vec::from_iter(plan.iter().map(|each| &each.partition));
        report.run(
            out,
            |out| table(out, ["TOPIC", "PARTITION", "LEADER", "CANDIDATES"], rows),
            || {
                Ok(with_progress("Electing", || {
                    admin.elect(election, &partitions, &[])
                })?)
            },
        )
    }

    fn plan(&self, admin: &mut Admin) -> Result<Vec<Planned>, Stop> {
        let selected = select_partitions(admin, &self.topic, &self.partition)?;
        let brokers = admin.describe_cluster()?.brokers;
        let may_lead = |id: &i32| {
            let broker = brokers.iter().find(|it| it.info.id == *id);
            broker.is_some_and(|it| !it.is_fenced && (self.unclean || !it.is_drained))
        };
        let (mut plan, mut blocked) = (Vec::new(), Vec::new());
        for topic in admin.topics()? {
            for each in &topic.partitions {
                let partition = TopicPartition::new(&topic.name, each.index);
                let is_selected = selected.is_empty() || selected.binary_search(&partition).is_ok();
                let Some(mut candidates) = self.candidates(each).filter(|_| is_selected) else {
                    continue;
                };
                candidates.retain(may_lead);
                match candidates.is_empty() {
                    true => blocked.push(partition),
                    false => plan.push(Planned {
                        partition,
                        leader: each.leader,
                        candidates,
                    }),
                }
            }
        }
        if let Some(first) = blocked.first() {
            let why = match self.unclean {
                true => "no replica is live",
                false => "the preferred replica is down, drained or out of sync",
            };
            let problem = format!(
                "{why} for {}, such as {first}",
                counted(blocked.len(), "partition")
            );
            match plan.is_empty() {
                true => return Err(Stop::Failed(problem)),
                false => print_note(format_args!("warning: {problem}")),
            }
        }
        Ok(plan)
    }

    /// `None` if the partition needs no election.
    fn candidates(&self, partition: &PartitionInfo) -> Option<Vec<i32>> {
        if self.unclean {
            return partition
                .leader
                .is_none()
                .then(|| partition.replicas.clone());
        }
        let preferred = partition.replicas.first().copied();
        let in_sync = preferred.filter(|id| partition.in_sync.contains(id));
        (partition.leader != preferred).then(|| Vec::from_iter(in_sync))
    }
}
