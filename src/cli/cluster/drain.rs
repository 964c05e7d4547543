//! `hayase cluster drain`: takes leadership off a broker, or gives it back.

use std::io::Write;

use serde_json::json;

use crate::cli::output::{Output, Stop, counted, json, table};
use crate::client::{Admin, PartitionInfo, TopicPartition};
use crate::config::{DRAINED_BROKERS, Edit};

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// Its node.id. The broker may be down
    #[arg(value_parser = clap::value_parser!(i32).range(0..))]
    id: i32,
    /// Let the broker lead again
    #[arg(long)]
    undo: bool,
}

impl Args {
    pub(super) fn run(
        self,
        admin: &mut Admin,
        out: &mut Output,
        as_json: bool,
    ) -> Result<(), Stop> {
        let Self { id, undo } = self;
        let brokers = admin.describe_cluster()?.brokers;
        if brokers.iter().all(|broker| broker.info.id != id) {
            return Err(Stop::Failed(format!("broker {id} is not registered")));
        }
        let edit = if undo { Edit::Subtract } else { Edit::Append };
        admin.edit_cluster_config(DRAINED_BROKERS, &edit(id.to_string()))?;
        if undo {
            let preferring = partitions_where(admin, |it| it.replicas.first() == Some(&id))?;
            admin.elect_preferred(&Vec::from_iter(&preferring))?;
        }
        let led = partitions_where(admin, |it| it.leader == Some(id))?;
        if as_json {
            let entry =
                |it: &TopicPartition| json!({ "topic": it.topic, "partition": it.partition });
            let leads = Vec::from_iter(led.iter().map(entry));
            let summary = json!({ "id": id, "drained": !undo, "leads": leads });
            return Ok(json(out, &summary)?);
        }
        let count = counted(led.len(), "partition");
        if undo || led.is_empty() {
            let state = if undo { "no longer drained" } else { "drained" };
            return Ok(writeln!(out, "Broker {id} is {state}, and leads {count}.")?);
        }
        writeln!(
            out,
            "Broker {id} is drained, but still leads {count} that no other replica can take over:\n"
        )?;
        let rows = (led.into_iter()).map(|it| [it.topic, it.partition.to_string()]);
        Ok(table(out, ["TOPIC", "PARTITION"], rows)?)
    }
}

fn partitions_where(
    admin: &mut Admin,
    matches: impl Fn(&PartitionInfo) -> bool,
) -> Result<Vec<TopicPartition>, Stop> {
    let mut found = Vec::new();
    for topic in admin.topics()? {
        let matching = topic.partitions.iter().filter(|it| matches(it));
        found.extend(matching.map(|it| TopicPartition::new(&topic.name, it.index)));
    }
    Ok(found)
}
