//! `hayase cluster describe`: the brokers, the controller, and the partitions that need attention.

use std::io::Write;

use serde::Serialize;

use crate::cli::output::{Output, Stop, counted, ids, json, or_dash, table};
use crate::client::Admin;
use crate::escape::escaped;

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
    /// Replicas whose logs are damaged, missing, or cannot be opened.
    damaged: Vec<DamagedReplica>,
    /// Live brokers that did not answer DescribeLogDirs.
    silent: Vec<i32>,
    /// The voters that are no brokers.
    dedicated_controllers: Vec<i32>,
    /// Those of them that the controller does not hear from.
    silent_controllers: Vec<i32>,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
struct DamagedReplica {
    topic: String,
    partition: i32,
    broker: i32,
}

#[derive(Serialize)]
struct BrokerSummary {
    id: i32,
    host: String,
    port: u16,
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
}

pub(super) fn run(
    admin: &mut Admin,
    check: bool,
    out: &mut Output,
    as_json: bool,
) -> Result<(), Stop> {
    let description = Description::gather(admin)?;
    let printed = if as_json {
        json(out, &description)
    } else {
        description.print(out)
    };
    let faults = description.faults();
    if check && !faults.is_empty() {
        return Err(Stop::Failed(faults.join("; ")));
    }
    Ok(printed?)
}

impl Description {
    fn gather(admin: &mut Admin) -> Result<Self, Stop> {
        let quorum = admin.quorum()?;
        let cluster = admin.describe_cluster()?;
        let mut all = Vec::new();
        for topic in admin.topics()? {
            all.extend(topic.partitions.into_iter().map(|each| PartitionSummary {
                topic: topic.name.clone(),
                partition: each.index,
                leader: each.leader,
                replicas: each.replicas,
                in_sync: each.in_sync,
            }));
        }
        let (mut damaged, mut silent) = (Vec::new(), Vec::new());
        let live = cluster.brokers.iter().filter(|broker| !broker.is_fenced);
        // Without a controller no broker is fenced, and each dead broker would cost a timeout.
        for broker in live.filter(|_| quorum.is_some()).map(|it| it.info.id) {
            match admin.damaged_replicas(broker) {
                Ok(replicas) => damaged.extend(replicas.into_iter().map(|each| DamagedReplica {
                    topic: each.topic.to_string(),
                    partition: each.partition,
                    broker,
                })),
                Err(_) => silent.push(broker),
            }
        }
        damaged.sort_unstable();
        let dedicated = |voters: &[i32]| {
            let is_broker = |id| cluster.brokers.iter().any(|it| it.info.id == id);
            Vec::from_iter(voters.iter().copied().filter(|id| !is_broker(*id)))
        };
        let (dedicated_controllers, silent_controllers) = (quorum
            .as_ref()
            .map(|it| (dedicated(&it.voters), dedicated(&it.silent))))
        .unwrap_or_default();
        let brokers = cluster.brokers.into_iter().map(|broker| {
            let id = broker.info.id;
            BrokerSummary {
                id,
                host: broker.info.host,
                port: broker.info.port,
                rack: broker.info.rack,
                fenced: broker.is_fenced,
                drained: broker.is_drained,
                voter: quorum.as_ref().map(|quorum| quorum.voters.contains(&id)),
                leaders: all.iter().filter(|each| each.leader == Some(id)).count(),
                replicas: all.iter().filter(|p| p.replicas.contains(&id)).count(),
            }
        });
        let (brokers, partitions) = (brokers.collect(), all.len());
        let (leaderless, under_replicated) = all
            .into_iter()
            .filter(|each| each.leader.is_none() || each.in_sync.len() < each.replicas.len())
            .partition(|each| each.leader.is_none());
        Ok(Self {
            id: cluster.cluster_id,
            auto_rebalance: cluster.rebalances_by_itself,
            controller: quorum.map(|quorum| quorum.leader),
            brokers,
            partitions,
            leaderless,
            under_replicated,
            damaged,
            silent,
            dedicated_controllers,
            silent_controllers,
        })
    }

    fn faults(&self) -> Vec<String> {
        let fenced = self.brokers.iter().filter(|broker| broker.fenced).count();
        let counts = [
            (fenced, "fenced broker"),
            (self.leaderless.len(), "leaderless partition"),
            (self.under_replicated.len(), "under-replicated partition"),
            (self.damaged.len(), "damaged replica"),
            (self.silent.len(), "silent broker"),
            (self.silent_controllers.len(), "silent controller"),
        ];
        let counts = counts.into_iter().filter(|(count, _)| *count > 0);
        let no_controller = self.controller.is_none().then(|| "no controller".into());
        (no_controller.into_iter())
            .chain(counts.map(|(count, noun)| counted(count, noun)))
            .chain(self.first_damaged())
            .collect()
    }

    fn first_damaged(&self) -> Option<String> {
        let DamagedReplica {
            topic,
            partition,
            broker,
        } = self.damaged.first()?;
        Some(format!("see {topic}-{partition} on broker {broker}"))
    }

    fn print(&self, out: &mut Output) -> std::io::Result<()> {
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
            let address = match broker.host.contains(':') {
                true => format!("[{}]:{}", broker.host, broker.port),
                false => format!("{}:{}", broker.host, broker.port),
            };
            let state = match (broker.fenced, broker.drained) {
                (false, false) => "live",
                (false, true) => "drained",
                (true, false) => "fenced",
                (true, true) => "fenced,drained",
            };
            [
                broker.id.to_string(),
                address,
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
            self.print_unhealthy(out)?;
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
                self.damaged.iter().map(row),
            )?;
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

    fn print_unhealthy(&self, out: &mut Output) -> std::io::Result<()> {
        writeln!(out)?;
        let unhealthy = self.leaderless.iter().chain(&self.under_replicated);
        let rows = unhealthy.map(|each| {
            [
                each.topic.clone(),
                each.partition.to_string(),
                or_dash(each.leader),
                ids(&each.replicas),
                ids(&each.in_sync),
            ]
        });
        let headings = ["TOPIC", "PARTITION", "LEADER", "REPLICAS", "IN-SYNC"];
        table(out, headings, rows)
    }
}
