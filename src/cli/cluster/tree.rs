//! `hayase cluster tree`: the live state, laid out as Kafka once kept it in ZooKeeper.
//!
//! It is put together from ordinary requests, and only those that the path needs are made.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::{Map, Value, json};

use crate::cli::output::{Output, Stop, json, print_note};
use crate::client::{Admin, Error, TopicInfo};
use crate::escape::escaped;
use crate::protocol::ErrorCode;

/// One step of a path. Numbers sort by their value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct PathStep(Option<u32>, String);

impl PathStep {
    fn new(step: &str) -> Self {
        Self(step.parse().ok(), step.to_owned())
    }
}

#[derive(Default)]
struct TreeNode {
    data: Value,
    children: BTreeMap<PathStep, TreeNode>,
}

fn steps(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|step| !step.is_empty())
}

/// The ids of groups and members may be empty or hold a slash, and are one step all the same.
fn step_for(id: &str) -> String {
    match id {
        "" => "%".to_owned(),
        id => id.replace('%', "%25").replace('/', "%2F"),
    }
}

impl TreeNode {
    fn find(&self, path: &str) -> Option<&Self> {
        steps(path).try_fold(self, |node, step| node.children.get(&PathStep::new(step)))
    }

    /// Creates any missing nodes on the path.
    fn at(&mut self, path: &str) -> &mut Self {
        steps(path).fold(self, |node, step| {
            node.children.entry(PathStep::new(step)).or_default()
        })
    }

    fn flatten(&self, path: &str, into: &mut Map<String, Value>) {
        into.insert(path.to_owned(), self.data.clone());
        for (PathStep(_, step), child) in &self.children {
            child.flatten(&format!("{}/{step}", path.trim_end_matches('/')), into);
        }
    }

    fn print(&self, out: &mut impl Write, label: &str, indent: &str) -> io::Result<()> {
        match &self.data {
            Value::Null => writeln!(out, "{}", escaped(label))?,
            data => write!(out, "{}  ", escaped(label)).and_then(|()| json(out, data))?,
        }
        for (place, (PathStep(_, step), child)) in self.children.iter().enumerate() {
            let (branch, below) = match place + 1 == self.children.len() {
                true => ("└── ", "    "),
                false => ("├── ", "│   "),
            };
            let label = format!("{indent}{branch}{step}");
            child.print(out, &label, &format!("{indent}{below}"))?;
        }
        Ok(())
    }
}

struct TreeBuilder<'a> {
    admin: &'a mut Admin,
    wanted: &'a str,
    root: TreeNode,
}

pub(super) fn run(
    admin: &mut Admin,
    path: &str,
    out: &mut Output,
    as_json: bool,
) -> Result<(), Stop> {
    let path = format!("/{}", steps(path).collect::<Vec<_>>().join("/"));
    let mut builder = TreeBuilder {
        admin,
        wanted: &path,
        root: TreeNode::default(),
    };
    builder.add_cluster()?;
    builder.add_topics()?;
    builder.add_groups()?;
    let node = (builder.root.find(&path))
        .ok_or_else(|| Stop::Failed(format!("there is nothing at {path}")))?;
    if !as_json {
        return Ok(node.print(out, &path, "")?);
    }
    let mut nodes = Map::new();
    node.flatten(&path, &mut nodes);
    Ok(json(out, &nodes)?)
}

/// `None` for what has been deleted since it was listed.
fn unless_gone<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(error) if error.is_unknown_topic() => Ok(None),
        Err(error) if error.refused_with() == Some(ErrorCode::GroupIdNotFound) => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl TreeBuilder<'_> {
    /// Whether anything at or under `path` will be shown.
    fn wants(&self, path: &str) -> bool {
        steps(path).zip(steps(self.wanted)).all(|(a, b)| a == b)
    }

    fn add_cluster(&mut self) -> Result<(), Error> {
        if (self.wants("/controller") || self.wants("/controller_epoch"))
            && let Some(quorum) = self.admin.quorum()?
        {
            self.root.at("/controller").data = json!({ "brokerid": quorum.leader });
            self.root.at("/controller_epoch").data = json!(quorum.term);
        }
        let cluster = self.admin.cluster()?;
        self.root.at("/cluster/id").data = json!({ "id": cluster.id });
        for broker in cluster.brokers {
            self.root.at(&format!("/brokers/ids/{}", broker.id)).data =
                json!({ "host": broker.host, "port": broker.port, "rack": broker.rack });
        }
        if self.wants("/admin/reassign_partitions") && self.has_controller()? {
            for moving in self.admin.reassignments()? {
                let (topic, index) = (moving.partition.topic, moving.partition.partition);
                let path = format!("/admin/reassign_partitions/{topic}/{index}");
                self.root.at(&path).data =
                    json!({ "adding": moving.adding, "removing": moving.removing });
            }
            self.root.at("/admin/reassign_partitions");
        }
        Ok(())
    }

    fn has_controller(&mut self) -> Result<bool, Error> {
        match self.wants("/controller") {
            true => Ok(self.root.find("/controller").is_some()),
            false => Ok(self.admin.quorum()?.is_some()),
        }
    }

    fn add_topics(&mut self) -> Result<(), Error> {
        let folders = ["/brokers/topics", "/config/topics"];
        if !folders.iter().any(|folder| self.wants(folder)) {
            return Ok(());
        }
        for folder in folders {
            self.root.at(folder);
        }
        for topic in self.admin.topics()? {
            let [state, config] = folders.map(|folder| format!("{folder}/{}", topic.name));
            add_partitions(self.root.at(&state), &topic);
            if self.wants(&config)
                && let Some(settings) = unless_gone(self.admin.topic_config(&topic.name))?
            {
                let own: Map<_, _> = (settings.into_iter())
                    .filter(|setting| setting.overridden)
                    .map(|setting| (setting.name, setting.value.into()))
                    .collect();
                self.root.at(&config).data = json!({ "config": own });
            }
        }
        Ok(())
    }

    fn add_groups(&mut self) -> Result<(), Error> {
        if !self.wants("/consumers") {
            return Ok(());
        }
        // Dead brokers then stay listed, and asking one for its groups would fail the whole tree.
        if self.wanted == "/" && !self.has_controller()? {
            print_note("There is no controller, so /consumers is left out.");
            return Ok(());
        }
        self.root.at("/consumers");
        for id in self.admin.groups()? {
            let path = format!("/consumers/{}", step_for(&id));
            if !self.wants(&path) {
                continue;
            }
            let Some(group) = unless_gone(self.admin.group(&id))? else {
                continue;
            };
            let offsets = unless_gone(self.admin.committed_offsets(&id))?;
            let node = self.root.at(&path);
            node.data = json!({ "state": group.state });
            for folder in ["ids", "owners", "offsets"] {
                node.at(folder);
            }
            for member in group.members {
                node.at(&format!("ids/{}", step_for(&member.id))).data =
                    json!({ "client_id": member.client_id, "host": member.host });
                for each in member.partitions {
                    let path = format!("owners/{}/{}", step_for(&each.topic), each.partition);
                    node.at(&path).data = json!(member.id);
                }
            }
            for (each, offset) in offsets.unwrap_or_default() {
                node.at(&format!("offsets/{}/{}", each.topic, each.partition))
                    .data = json!(offset);
            }
        }
        Ok(())
    }
}

fn add_partitions(node: &mut TreeNode, topic: &TopicInfo) {
    node.data = json!({ "topic_id": topic.id });
    for each in &topic.partitions {
        let partition = node.at(&format!("partitions/{}", each.index));
        partition.data = json!({ "replicas": each.replicas });
        partition.at("state").data = json!({
            "leader": each.leader.unwrap_or(-1),
            "leader_epoch": each.leader_epoch,
            "isr": each.in_sync,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_sort_by_value_and_any_id_is_one_step() {
        let mut root = TreeNode::default();
        root.at("/p/10").data = json!(1);
        root.at("/p/9");
        root.at(&step_for("a/b\u{1b}"));
        root.at(&step_for(""));
        let mut out = Vec::new();
        root.print(&mut out, "/", "").unwrap();
        let expected = "/\n├── %\n├── a%2Fb\\u{1b}\n└── p\n    ├── 9\n    └── 10  1\n";
        assert_eq!(String::from_utf8(out).unwrap(), expected);
    }
}
