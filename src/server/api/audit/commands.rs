//! Describes the changes that a controller's command makes.

use crate::config::{Edit, may_be_secret};
use crate::log_text::{listed, quoted};
use crate::metadata::{
    ClusterImage, Command, ConfigChange, Election, NewTopic, Outcome, QuotaChange, QuotaName,
    Reassignment, Resource, TopicRef, TopicSummary, UserChange,
};
use crate::protocol::{PartitionId, TopicId};
use crate::security::acl::Acl;
use crate::security::scram::Mechanism;

/// One line for each item that has taken effect. Without an outcome, for each that may have. `image`
/// is from before the command.
pub(super) fn describe(
    command: &Command,
    outcome: Option<&Outcome>,
    image: &ClusterImage,
) -> Vec<String> {
    let summary = |index: usize| match outcome? {
        Outcome::Topics(results) => results.get(index)?.as_ref().ok(),
        _ => None,
    };
    let asked: Vec<_> = match (command, outcome) {
        (_, Some(Outcome::Refused(_))) => Vec::new(),
        (Command::CreateTopics { topics, .. }, _) => (topics.iter().enumerate())
            .map(|(index, topic)| create_topic(topic, summary(index)))
            .collect(),
        (Command::DeleteTopics(topics), _) => (topics.iter().enumerate())
            .map(|(index, topic)| match (summary(index), topic) {
                (Some(deleted), _) => format!("delete {}", summarized(deleted)),
                (None, TopicRef::Name(name)) => format!("delete topic {}", quoted(name)),
                (None, TopicRef::Id(id)) => format!("delete topic {}", topic_name(image, *id)),
            })
            .collect(),
        (Command::CreatePartitions { topics, .. }, _) => (topics.iter())
            .map(|it| format!("grow topic {} to {} partitions", quoted(&it.name), it.count))
            .collect(),
        (Command::AlterConfigs { changes, .. }, _) => (changes.iter())
            .map(|change| alter_settings(change, outcome.is_some()))
            .collect(),
        (
            Command::ElectLeaders {
                election,
                partitions,
            },
            _,
        ) => {
            let kind = match election {
                Election::Preferred => "the preferred",
                Election::Unclean => "an unclean",
            };
            let elect = |&id| format!("elect {kind} leader of {}", partition_name(image, id));
            partitions.iter().map(elect).collect()
        }
        (Command::Reassign { moves, .. }, _) => {
            moves.iter().map(|it| reassign(it, image)).collect()
        }
        (Command::Unregister(node), _) => vec![format!("unregister node {node}")],
        (Command::AlterUsers(changes), _) => changes.iter().map(alter_user).collect(),
        (Command::CreateAcls(acls), _) => acls.iter().map(|it| acl("create", it)).collect(),
        (Command::DeleteAcls(_), Some(Outcome::DeletedAcls(matches))) => {
            // Several filters may match one ACL.
            let deleted = std::collections::BTreeSet::from_iter(matches.iter().flatten().flatten());
            deleted.into_iter().map(|it| acl("delete", it)).collect()
        }
        (Command::DeleteAcls(filters), _) => {
            vec![format!(
                "delete the ACLs that {} filter(s) match",
                filters.len()
            )]
        }
        (Command::AlterQuotas { changes, .. }, _) => changes.iter().map(alter_quotas).collect(),
        (Command::UpdateFeatures { updates, .. }, _) => (updates.iter())
            .map(|it| format!("set feature {} to level {}", quoted(&it.name), it.level))
            .collect(),
        // No client's request becomes one of these. They are listed so that a new command is noticed.
        (
            Command::AllocateProducerIds
            | Command::Register(_)
            | Command::Heartbeat { .. }
            | Command::Fence { .. }
            | Command::SetVoterCount(_)
            | Command::AlterPartitions { .. }
            | Command::ReportLogs { .. }
            | Command::ReplicaFailed { .. }
            | Command::AskProgress
            | Command::CreateFirstUser(_)
            | Command::FinalizeFormat
            | Command::ReportLoad { .. }
            | Command::ChangeRemoteLog { .. }
            | Command::FinishRemoteDeletion(_),
            _,
        ) => Vec::new(),
    };
    let is_refused = |index: usize| match outcome {
        Some(Outcome::Topics(_)) => summary(index).is_none(),
        Some(Outcome::Configs(results) | Outcome::Partitions(results)) => {
            results.get(index).is_none_or(Result::is_err)
        }
        _ => false,
    };
    let accepted = asked
        .into_iter()
        .enumerate()
        .filter(|(index, _)| !is_refused(*index));
    accepted.map(|(_, change)| change).collect()
}

/// The topic's id, if this broker does not know it.
pub(super) fn topic_name(image: &ClusterImage, id: TopicId) -> String {
    (image.topic_by_id(id)).map_or_else(|| id.to_string(), |topic| quoted(&topic.name))
}

fn partition_name(image: &ClusterImage, id: PartitionId) -> String {
    format!(
        "partition {} of topic {}",
        id.index,
        topic_name(image, id.topic)
    )
}

fn summarized(topic: &TopicSummary) -> String {
    format!(
        "topic {} (id {}, {} partition(s), replication factor {})",
        quoted(&topic.name),
        topic.id,
        topic.partitions,
        topic.replication_factor
    )
}

fn create_topic(asked: &NewTopic, created: Option<&TopicSummary>) -> String {
    let verb = if asked.restored.is_empty() {
        "create"
    } else {
        "restore"
    };
    match created {
        None => format!("{verb} topic {}", quoted(&asked.name)),
        Some(topic) if topic.overrides.is_empty() => format!("{verb} {}", summarized(topic)),
        Some(topic) => {
            let settings =
                (topic.overrides.iter()).map(|(key, value)| format!("{key}={}", quoted(value)));
            format!("{verb} {} with {}", summarized(topic), listed(settings))
        }
    }
}

/// Until the controller has accepted a key, it may be a misspelling of one that holds a password.
fn alter_settings(change: &ConfigChange, is_accepted: bool) -> String {
    let (resource, has_secrets) = match &change.resource {
        Resource::Topic(name) => (format!("topic {}", quoted(name)), false),
        Resource::Group(name) => (format!("group {}", quoted(name)), false),
        Resource::Broker(node) => (format!("broker {node}"), true),
        Resource::Cluster => ("all brokers".to_owned(), true),
    };
    let verb = if change.replace { "replace" } else { "alter" };
    let is_hidden = |key: &str| !is_accepted || has_secrets && may_be_secret(key);
    format!(
        "{verb} the settings of {resource}: {}",
        edits(&change.edits, is_hidden)
    )
}

pub(super) fn edits(edits: &[(String, Edit)], is_hidden: impl Fn(&str) -> bool) -> String {
    if edits.is_empty() {
        return "none".into();
    }
    listed(edits.iter().map(|(key, edit)| {
        let shown = |value| match is_hidden(key) {
            true => "[hidden]".to_owned(),
            false => quoted(value),
        };
        let key = quoted(key);
        match edit {
            Edit::Set(value) => format!("set {key} to {}", shown(value)),
            Edit::Delete => format!("unset {key}"),
            Edit::Append(value) => format!("add {} to {key}", shown(value)),
            Edit::Subtract(value) => format!("remove {} from {key}", shown(value)),
        }
    }))
}

fn reassign(asked: &Reassignment, image: &ClusterImage) -> String {
    let name = partition_name(image, asked.partition);
    let old =
        (image.partition(asked.partition).into_iter()).flat_map(|(_, state)| state.replicas.iter());
    match &asked.replicas {
        Some(new) => format!(
            "reassign {name} from [{}] to [{}]",
            listed(old),
            listed(new)
        ),
        None => format!("cancel the reassignment of {name}"),
    }
}

fn alter_user(change: &UserChange) -> String {
    let set = change.set.iter().map(|it| ("set", it.mechanism));
    let removed = change.remove.iter().map(|&code| ("remove", code));
    let steps = set.chain(removed).filter_map(|(verb, code)| {
        Some(format!(
            "{verb} the {} password",
            Mechanism::from_code(code)?
        ))
    });
    format!("{} of user {}", listed(steps), quoted(&change.name))
}

fn acl(verb: &str, acl: &Acl) -> String {
    format!(
        "{verb} the ACL {:?} {:?} on {:?} {:?} {} for {} from {}",
        acl.permission,
        acl.operation,
        acl.pattern_type,
        acl.resource_type,
        quoted(&acl.name),
        quoted(&acl.principal),
        quoted(&acl.host)
    )
}

fn alter_quotas(QuotaChange { entity, edits }: &QuotaChange) -> String {
    let parts = [
        ("user", &entity.user),
        ("client id", &entity.client_id),
        ("address", &entity.ip),
    ];
    let parts = parts.into_iter().filter_map(|(kind, name)| {
        Some(match name.as_ref()? {
            QuotaName::Default => format!("the default {kind}"),
            QuotaName::Named(name) => format!("{kind} {}", quoted(name)),
        })
    });
    let edits = edits.iter().map(|(key, value)| match value {
        Some(value) => format!("set {} to {value}", quoted(key)),
        None => format!("unset {}", quoted(key)),
    });
    format!("alter the quotas of {}: {}", listed(parts), listed(edits))
}
