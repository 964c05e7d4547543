//! The changes that the console makes. Each request only shows the effect, and returns a token with
//! which [`apply`] makes exactly that change.

use serde::Deserialize;
use serde_json::{Value, json};

use super::input::{parse_offset, short, short_or_null};
use crate::client::{
    ConfigResource, NewTopic, Position, Producer, ProducerConfig, Setting, partition_for_key,
};
use crate::console::error::ApiError;
use crate::console::user::{Change, User};
use crate::tools::names::select_partitions;
use crate::tools::record::OwnedRecord;
use crate::tools::reset::{OffsetChange, ResetRequest, Target};
use crate::tools::values::{counted, format_setting, format_size, parse_setting, parse_time};

/// Lowering one of these lets the brokers delete records.
const RETENTION_LIMITS: [&str; 2] = ["retention.ms", "retention.bytes"];

#[derive(Default)]
struct Preview {
    summary: String,
    columns: &'static [&'static str],
    rows: Vec<Vec<String>>,
    warnings: Vec<String>,
    /// `None` if it cannot be made now.
    change: Option<Change>,
}

impl Preview {
    fn offer(self, user: &User) -> Value {
        json!({
            "summary": self.summary,
            "columns": self.columns,
            "rows": self.rows,
            "warnings": self.warnings,
            "token": self.change.map(|change| user.propose(change)),
        })
    }
}

#[derive(Deserialize)]
pub struct Confirmation {
    token: String,
}

pub fn apply(user: &User, confirmation: &Confirmation) -> Result<Value, ApiError> {
    Ok(json!({"message": user.apply(&confirmation.token)?}))
}

/// Reads lines of `NAME=VALUE`, and skips blank ones.
fn pairs(text: &str) -> Result<Vec<(&str, &str)>, ApiError> {
    let lines = (1..).zip(text.lines()).filter(|it| !it.1.trim().is_empty());
    let pairs = lines.map(|(number, line)| match line.split_once('=') {
        Some((name, value)) if !name.trim().is_empty() => Ok((name.trim(), value.trim())),
        _ => Err(ApiError::invalid(format!(
            "line {number} is not NAME=VALUE"
        ))),
    });
    pairs.collect()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateTopic {
    #[serde(deserialize_with = "short")]
    topic: String,
    partitions: Option<i32>,
    replication_factor: Option<i16>,
    #[serde(default, deserialize_with = "short")]
    settings: String,
}

pub fn create_topic(user: &User, request: CreateTopic) -> Result<Value, ApiError> {
    let (name, mut rows) = (request.topic, Vec::new());
    let mut topic = NewTopic::new(&name);
    topic = request
        .partitions
        .into_iter()
        .fold(topic, NewTopic::partitions);
    topic = (request.replication_factor.into_iter()).fold(topic, NewTopic::replication_factor);
    for (key, typed) in pairs(&request.settings)? {
        let value = parse_setting(key, typed).map_err(ApiError::invalid)?;
        rows.push(vec![key.to_owned(), format_setting(key, &value)]);
        topic = topic.config(key, value);
    }
    let summary = match user.with_admin(|admin| Ok(admin.validate_topic(&topic)?))? {
        Some((partitions, replicas)) => {
            let (partitions, replicas) = (
                counted(partitions, "partition"),
                counted(replicas, "replica"),
            );
            format!("{name} will have {partitions}, with {replicas} each.")
        }
        None => format!("The cluster would accept {name}."),
    };
    let change: Change = Box::new(move |admin| {
        admin.create_topic(&topic)?;
        Ok(format!("Created {name}."))
    });
    let preview = Preview {
        summary,
        columns: &["Setting", "Value"],
        rows,
        change: Some(change),
        ..Preview::default()
    };
    Ok(preview.offer(user))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AlterSetting {
    #[serde(deserialize_with = "short")]
    topic: String,
    #[serde(deserialize_with = "short")]
    name: String,
    /// `None` returns it to the broker's default.
    #[serde(deserialize_with = "short_or_null")]
    value: Option<String>,
}

pub fn alter_setting(user: &User, request: AlterSetting) -> Result<Value, ApiError> {
    let AlterSetting { topic, name, value } = request;
    let value = value
        .map(|typed| parse_setting(&name, typed.trim()))
        .transpose();
    let value = value.map_err(ApiError::invalid)?;
    let settings = user.with_admin(|admin| {
        admin.validate_config(ConfigResource::Topic(&topic), &[(&name, value.as_deref())])?;
        Ok(admin.topic_config(&topic)?)
    })?;
    let is_named = |setting: &Setting| setting.name == name;
    let current = settings.into_iter().find(is_named).and_then(|it| it.value);
    let shown = |value: &Option<String>, absent: &str| {
        (value.as_ref()).map_or(absent.to_owned(), |value| format_setting(&name, value))
    };
    let (before, after) = (
        shown(&current, "none"),
        shown(&value, "the broker's default"),
    );
    let warning = may_delete_records(&name, current.as_deref(), value.as_deref())
        .then(|| "The brokers may then delete records that they keep now, for good.".to_owned());
    let preview = Preview {
        summary: format!("This changes one setting of {topic}."),
        columns: &["Setting", "Now", "Then"],
        rows: vec![vec![name.clone(), before, after]],
        warnings: Vec::from_iter(warning),
        change: Some(Box::new(move |admin| {
            admin.alter_topic_config(&topic, &[(&name, value.as_deref())])?;
            Ok(format!("Changed {name} of {topic}."))
        })),
    };
    Ok(preview.offer(user))
}

/// A new value of `None` is the broker's default, which may be anything.
fn may_delete_records(name: &str, current: Option<&str>, new: Option<&str>) -> bool {
    // -1 is no limit.
    let limit = |text: &str| text.parse().unwrap_or(u64::MAX);
    match name {
        "cleanup.policy" | "remote.storage.enable" => current != new,
        _ => RETENTION_LIMITS.contains(&name) && new.map(limit) < current.map(limit),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Produce {
    #[serde(deserialize_with = "short")]
    topic: String,
    partition: Option<i32>,
    key: Option<String>,
    value: Option<String>,
    #[serde(default, deserialize_with = "short")]
    headers: String,
}

pub fn produce(user: &User, request: Produce) -> Result<Value, ApiError> {
    let Produce {
        topic, key, value, ..
    } = request;
    let (topics, chosen) = (std::slice::from_ref(&topic), request.partition.as_slice());
    let partitions = user.with_admin(|admin| Ok(select_partitions(admin, topics, chosen)?))?;
    let count = partitions.len().max(1) as i32;
    let (partition, reason) = match (request.partition, &key) {
        (Some(partition), _) => (partition, ""),
        (None, Some(key)) => (partition_for_key(key.as_bytes(), count), ", by its key"),
        (None, None) => (fastrand::i32(0..count), ", chosen at random"),
    };
    let headers = pairs(&request.headers)?;
    let size = |part: &Option<String>| {
        (part.as_ref()).map_or("null".to_owned(), |it| format_size(it.len() as u64))
    };
    let rows = vec![vec![size(&key), size(&value), headers.len().to_string()]];
    let warning = match value.as_deref().map(str::trim_start) {
        None => Some("In a compacted topic, a null value deletes its key.".to_owned()),
        Some(text) if text.starts_with(['{', '[']) => {
            let problem = serde_json::from_str::<serde::de::IgnoredAny>(text).err();
            problem.map(|it| format!("The value looks like JSON, but is not valid: {it}."))
        }
        Some(_) => None,
    };
    let header = |(name, value): (&str, &str)| (name.into(), Some(value.into()));
    let record = OwnedRecord {
        partition: Some(partition),
        key: key.map(Vec::from),
        value: value.map(Vec::from),
        headers: headers.into_iter().map(header).collect(),
        ..OwnedRecord::default()
    };
    let preview = Preview {
        summary: format!("The record goes to partition {partition} of {topic}{reason}."),
        columns: &["Key", "Value", "Headers"],
        rows,
        warnings: Vec::from_iter(warning),
        change: Some(Box::new(move |admin| {
            let mut config = ProducerConfig::new(admin.connection().clone());
            config.create_topics = false;
            config.delivery_timeout = config.connection.request_timeout + config.linger;
            let receipt = record.send(&Producer::connect(config)?, &topic)?.wait()?;
            let offset = receipt.offset.map(|it| format!(" at offset {it}"));
            Ok(format!(
                "Wrote to {topic}-{partition}{}.",
                offset.unwrap_or_default()
            ))
        })),
    };
    Ok(preview.offer(user))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ResetOffsets {
    #[serde(deserialize_with = "short")]
    group: String,
    #[serde(default, deserialize_with = "short_or_null")]
    topic: Option<String>,
    partition: Option<i32>,
    target: ResetTarget,
    /// The offset or the time, as it was typed.
    #[serde(default)]
    from: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum ResetTarget {
    Start,
    End,
    Offset,
    Time,
}

pub fn reset_offsets(user: &User, request: ResetOffsets) -> Result<Value, ApiError> {
    if request.partition.is_some() && request.topic.is_none() {
        return Err(ApiError::invalid("a partition needs its topic"));
    }
    let position = match request.target {
        ResetTarget::Start => Position::Start,
        ResetTarget::End => Position::End,
        ResetTarget::Offset => Position::Offset(parse_offset(&request.from)?),
        ResetTarget::Time => Position::Time(parse_time(&request.from).map_err(ApiError::invalid)?),
    };
    let request = ResetRequest {
        group: request.group,
        target: Target::To(position),
        topics: Vec::from_iter(request.topic),
        partitions: Vec::from_iter(request.partition),
        create: false,
        share: false,
    };
    let plan = user.with_admin(|admin| Ok(request.plan(admin)?))?;
    let partitions = counted(plan.changes.len(), "partition");
    let mut warnings = Vec::new();
    if plan.members > 0 {
        let members = counted(plan.members, "active member");
        warnings.push(format!(
            "The group has {members}, and its offsets can only be set while it has none. Stop its \
             consumers, and check again."
        ));
    }
    let bounds_reached = plan.changes.iter().filter_map(|it| it.new.warning.clone());
    warnings.extend(bounds_reached.take(3));
    let mut preview = Preview {
        summary: format!("This moves {} in {partitions}.", plan.group),
        columns: &["Partition", "Now", "Then", "Effect"],
        rows: plan.changes.iter().map(offset_row).collect(),
        warnings,
        change: None,
    };
    if plan.members == 0 {
        preview.change = Some(Box::new(move |admin| {
            plan.execute(admin)?;
            Ok(format!("Moved {} in {partitions}.", plan.group))
        }));
    }
    Ok(preview.offer(user))
}

fn offset_row(OffsetChange { current, new, .. }: &OffsetChange) -> Vec<String> {
    let records = |count: i64| counted(count.unsigned_abs() as usize, "record");
    let step = current.map(|it| new.offset - it.max(new.log.start).min(new.log.end));
    let effect = match step {
        None => format!("has {} to read", records(new.log.end - new.offset)),
        Some(0) => "none".to_owned(),
        Some(step @ 1..) => format!("skips {}", records(step)),
        Some(step) => format!("reads {} again", records(step)),
    };
    let current = current.map_or("none".to_owned(), |offset| offset.to_string());
    vec![
        new.partition.to_string(),
        current,
        new.offset.to_string(),
        effect,
    ]
}
