//! How the parts of a snapshot appear in lists: their text, their order and their JSON.

use serde_json::{Value, json};

use crate::console::listing::{Row, SortKey};
use crate::console::snapshot::{
    GroupSample, MemberSample, OffsetSample, PartitionSample, TopicSample,
};

const TREND_POINTS: usize = 30;
const MAX_ASSIGNMENT_SHOWN: usize = 12;

fn exact(offset: Option<i64>) -> Option<String> {
    offset.map(|offset| offset.to_string())
}

impl Row for TopicSample {
    fn text(&self) -> String {
        self.name.clone()
    }

    fn sort_key(&self, column: &str) -> Option<SortKey<'_>> {
        Some(match column {
            "name" => SortKey::Text(&self.name),
            "partitions" => SortKey::of(self.partitions.len()),
            "records" => SortKey::Number(self.records()),
            "size" => SortKey::Number(self.size_bytes.map(|it| it as i64)),
            "rate" => SortKey::Number(self.rate.latest().map(|it| (it * 1000.0) as i64)),
            "groups" => SortKey::of(self.groups),
            _ => return None,
        })
    }

    fn to_json(&self) -> Value {
        let partitions = || self.partitions.iter();
        json!({
            "name": self.name,
            "internal": self.is_internal,
            "partitions": self.partitions.len(),
            "replication_factor": partitions().map(|it| it.info.replicas.len()).min(),
            "leaderless": partitions().filter(|it| it.info.leader.is_none()).count(),
            "under_replicated": partitions().filter(|it| it.info.is_under_replicated()).count(),
            "records": self.records(),
            "size_bytes": self.size_bytes,
            "rate": self.rate.latest(),
            "groups": self.groups,
        })
    }
}

impl Row for PartitionSample {
    fn text(&self) -> String {
        self.info.index.to_string()
    }

    fn sort_key(&self, column: &str) -> Option<SortKey<'_>> {
        Some(match column {
            "partition" => SortKey::of(self.info.index),
            "leader" => SortKey::Number(self.info.leader.map(i64::from)),
            "end" => SortKey::Number(self.log.as_ref().map(|log| log.end)),
            "size" => SortKey::Number(self.size_bytes.map(|it| it as i64)),
            _ => return None,
        })
    }

    fn to_json(&self) -> Value {
        json!({
            "topic": self.topic,
            "partition": self.info.index,
            "leader": self.info.leader,
            "replicas": self.info.replicas,
            "in_sync": self.info.in_sync,
            "start": exact(self.log.as_ref().map(|log| log.start)),
            "end": exact(self.log.as_ref().map(|log| log.end)),
            "size_bytes": self.size_bytes,
        })
    }
}

impl Row for GroupSample {
    fn text(&self) -> String {
        self.id.clone()
    }

    fn sort_key(&self, column: &str) -> Option<SortKey<'_>> {
        Some(match column {
            "id" => SortKey::Text(&self.id),
            "kind" => SortKey::Text(self.kind),
            "state" => SortKey::Text(&self.state),
            "members" => SortKey::Number(self.member_count().map(|it| it as i64)),
            "lag" => SortKey::Number(self.lag),
            "time" => SortKey::Number(self.lag_ms),
            "stuck" => SortKey::Flagged(self.stuck > 0, self.lag),
            _ => return None,
        })
    }

    fn to_json(&self) -> Value {
        json!({
            "id": self.id,
            "kind": self.kind,
            "state": self.state,
            "members": self.member_count(),
            "topics": self.topics.len(),
            "lag": self.lag,
            "lag_ms": self.lag_ms,
            "unknown": self.unknown,
            "stuck": self.stuck,
            "trend": self.lag_history.thinned(TREND_POINTS),
        })
    }
}

impl Row for OffsetSample {
    fn text(&self) -> String {
        let client = self.client.as_deref().unwrap_or_default();
        format!("{} {client}", self.progress.partition)
    }

    fn sort_key(&self, column: &str) -> Option<SortKey<'_>> {
        let progress = &self.progress;
        Some(match column {
            "topic" => SortKey::Text(&progress.partition.topic),
            "partition" => SortKey::of(progress.partition.partition),
            "lag" => SortKey::Number(progress.lag),
            "time" => SortKey::Number(progress.lag_ms),
            // Not by lag as well, or the rows of a busy group would change places all the time.
            "stuck" => SortKey::Flagged(self.stuck_for.is_some(), None),
            _ => return None,
        })
    }

    fn to_json(&self) -> Value {
        let progress = &self.progress;
        json!({
            "topic": progress.partition.topic,
            "partition": progress.partition.partition,
            "committed": exact(progress.offset),
            "start": exact(progress.log.as_ref().map(|log| log.start)),
            "end": exact(progress.log.as_ref().map(|log| log.end)),
            "lag": progress.lag,
            "lag_ms": progress.lag_ms,
            "stuck_ms": self.stuck_for.map(|time| time.as_millis()),
            "client": self.client,
        })
    }
}

impl Row for MemberSample {
    fn text(&self) -> String {
        format!("{} {} {}", self.0.client_id, self.0.host, self.0.id)
    }

    fn sort_key(&self, column: &str) -> Option<SortKey<'_>> {
        Some(match column {
            "client" => SortKey::Text(&self.0.client_id),
            "host" => SortKey::Text(&self.0.host),
            "partitions" => SortKey::of(self.0.partitions.len()),
            _ => return None,
        })
    }

    fn to_json(&self) -> Value {
        let Self(member) = self;
        let shown = member.partitions.iter().take(MAX_ASSIGNMENT_SHOWN);
        let more = (member.partitions.len() > MAX_ASSIGNMENT_SHOWN).then(|| "…".to_owned());
        json!({
            "id": member.id,
            "instance_id": member.instance_id,
            "client_id": member.client_id,
            "host": member.host,
            "partitions": member.partitions.len(),
            "assignment": Vec::from_iter(shown.map(ToString::to_string).chain(more)).join(", "),
        })
    }
}
