//! The cluster, topics and groups. All but a topic's settings come from the user's last sample.

use serde::Deserialize;
use serde_json::{Value, json};

use super::input::short;
use crate::console::error::ApiError;
use crate::console::listing::{ListQuery, Row};
use crate::console::metrics::MetricsSource;
use crate::console::snapshot::{GroupSample, Snapshot, TopicSample};
use crate::console::user::User;
use crate::tools::names::nearest;
use crate::tools::values::explain_setting;

/// How many stuck groups, stuck partitions or troubled partitions a summary names.
const EXAMPLES: usize = 5;

#[derive(Deserialize)]
pub struct TopicQuery {
    #[serde(deserialize_with = "short")]
    topic: String,
}

#[derive(Deserialize)]
pub struct GroupQuery {
    group: String,
}

#[derive(Deserialize)]
pub struct ReadersQuery {
    /// Only the groups that read this topic.
    topic: Option<String>,
}

fn missing<'a>(kind: &str, name: &str, known: impl Iterator<Item = &'a str>) -> ApiError {
    let hint = nearest(name, known).map(|meant| format!(" Did you mean {meant}?"));
    let hint = hint.unwrap_or_default();
    ApiError::not_found(format!(
        "There is no {kind} {name} that you may describe.{hint}"
    ))
}

impl TopicQuery {
    fn find<'a>(&self, snapshot: &'a Snapshot) -> Result<&'a TopicSample, ApiError> {
        let known = snapshot.topics.iter().map(|topic| topic.name.as_str());
        (snapshot.topic(&self.topic)).ok_or_else(|| missing("topic", &self.topic, known))
    }
}

impl GroupQuery {
    fn find<'a>(&self, snapshot: &'a Snapshot) -> Result<&'a GroupSample, ApiError> {
        let known = snapshot.groups.iter().map(|group| group.id.as_str());
        (snapshot.group(&self.group)).ok_or_else(|| missing("group", &self.group, known))
    }
}

pub fn cluster(user: &User, metrics: &[MetricsSource]) -> Result<Value, ApiError> {
    user.with_snapshot(|snapshot| {
        let partitions = || snapshot.topics.iter().flat_map(|topic| &topic.partitions);
        let leaderless = partitions().filter(|it| it.info.leader.is_none());
        let troubled = leaderless.chain(partitions().filter(|it| it.info.is_under_replicated()));
        let by_lag = ListQuery {
            sort: Some("-lag".to_owned()),
            ..ListQuery::default()
        };
        let stuck = snapshot.groups.iter().filter(|group| group.stuck > 0);

        // No ACL guards `/metrics`, so the console applies the one for a cluster's own figures.
        let metrics = (snapshot.may_describe_cluster)
            .then(|| Vec::from_iter(metrics.iter().map(MetricsSource::to_json)));
        Ok(json!({
            "id": snapshot.cluster_id,
            "brokers": snapshot.brokers,
            "problems": snapshot.problems,
            "troubled": Vec::from_iter(troubled.take(EXAMPLES).map(Row::to_json)),
            "topics": snapshot.topics.len(),
            "partitions": partitions().count(),
            "groups": snapshot.groups.len(),
            "size_bytes": snapshot.size_bytes,
            "stuck": by_lag.select_pages_of(EXAMPLES, stuck)?,
            "rate": snapshot.rate,
            "lag": snapshot.lag,
            "metrics": metrics,
        }))
    })
}

pub fn topics(user: &User, list: &ListQuery) -> Result<Value, ApiError> {
    user.with_snapshot(|snapshot| list.select(&snapshot.topics))
}

pub fn topic(user: &User, query: &TopicQuery) -> Result<Value, ApiError> {
    user.with_snapshot(|snapshot| {
        let topic = query.find(snapshot)?;
        Ok(json!({"topic": topic.to_json(), "rate": topic.rate}))
    })
}

pub fn partitions(user: &User, query: &TopicQuery, list: &ListQuery) -> Result<Value, ApiError> {
    user.with_snapshot(|snapshot| list.select(&query.find(snapshot)?.partitions))
}

pub fn settings(user: &User, query: &TopicQuery) -> Result<Value, ApiError> {
    let settings = user.with_admin(|admin| Ok(admin.topic_config(&query.topic)?))?;
    let rows = settings.iter().map(|it| {
        let meaning = (it.value.as_ref()).and_then(|value| explain_setting(&it.name, value));
        json!({"name": it.name, "value": it.value, "meaning": meaning, "overridden": it.overridden})
    });
    Ok(rows.collect())
}

pub fn groups(user: &User, query: &ReadersQuery, list: &ListQuery) -> Result<Value, ApiError> {
    let is_wanted = |group: &&GroupSample| {
        (query.topic.as_ref()).is_none_or(|topic| group.topics.binary_search(topic).is_ok())
    };
    user.with_snapshot(|snapshot| list.select(snapshot.groups.iter().filter(is_wanted)))
}

pub fn group(user: &User, query: &GroupQuery) -> Result<Value, ApiError> {
    user.with_snapshot(|snapshot| {
        let group = query.find(snapshot)?;
        let stuck = group.offsets.iter().filter(|it| it.stuck_for.is_some());
        Ok(json!({
            "group": group.to_json(),
            "error": group.error.as_ref().map(ToString::to_string),
            "lag": group.lag_history,
            "lag_seconds": group.lag_seconds_history,
            "stuck": Vec::from_iter(stuck.take(EXAMPLES).map(Row::to_json)),
        }))
    })
}

pub fn offsets(user: &User, query: &GroupQuery, list: &ListQuery) -> Result<Value, ApiError> {
    user.with_snapshot(|snapshot| list.select(&query.find(snapshot)?.offsets))
}

pub fn members(user: &User, query: &GroupQuery, list: &ListQuery) -> Result<Value, ApiError> {
    user.with_snapshot(|snapshot| list.select(&query.find(snapshot)?.members))
}
