//! One record: a bounded excerpt of it as JSON, or its whole key or value as a file.

use std::fmt::Write;

use serde::Deserialize;
use serde_json::{Value, json};

use super::input::short;
use crate::client::{Admin, IsolationLevel, Record};
use crate::console::error::ApiError;
use crate::console::user::User;
use crate::tools::names::select_partitions;
use crate::tools::range::record_from;

/// How much of a record is sent to the page.
#[derive(Clone, Copy)]
pub struct Excerpt {
    /// Of the key, and of the value.
    part_bytes: usize,
    headers: usize,
}

const HEADER_BYTES: usize = 300;
/// A hex dump is four times as long as its bytes.
const MAX_BINARY_BYTES: usize = 4 << 10;

impl Excerpt {
    pub const IN_LIST: Self = Self {
        part_bytes: 1 << 10,
        headers: 8,
    };
    const ALONE: Self = Self {
        part_bytes: 128 << 10,
        headers: 200,
    };

    pub fn of(self, record: &Record<'_>) -> Value {
        let part = |bytes: Option<&[u8]>| bytes.map(|it| start_of(it, self.part_bytes));
        let headers = record.headers().take(self.headers).map(|header| {
            let value = header.value().map(|it| start_of(it, HEADER_BYTES));
            json!({"name": start_of(header.name(), HEADER_BYTES), "value": value})
        });
        json!({
            "partition": record.partition(),
            "offset": record.offset().to_string(),
            "timestamp_ms": record.timestamp_ms().to_string(),
            "key": part(record.key()),
            "value": part(record.value()),
            "headers": Vec::from_iter(headers),
            "header_count": record.headers().len(),
        })
    }
}

/// UTF-8 with a zero byte counts as binary: it is an integer or has a schema registry's prefix.
fn start_of(bytes: &[u8], max_bytes: usize) -> Value {
    let size = bytes.len();
    match str::from_utf8(bytes) {
        Ok(text) if !bytes.contains(&0) => {
            let start = &text[..text.floor_char_boundary(max_bytes)];
            json!({"size": size, "truncated": start.len() < size, "text": start})
        }
        _ => {
            let (start, mut hex) = (
                &bytes[..size.min(max_bytes).min(MAX_BINARY_BYTES)],
                String::new(),
            );
            let _ = start.iter().try_for_each(|byte| write!(hex, "{byte:02x}"));
            json!({"size": size, "truncated": start.len() < size, "hex": hex})
        }
    }
}

#[derive(Deserialize)]
pub struct RecordQuery {
    #[serde(deserialize_with = "short")]
    topic: String,
    partition: i32,
    offset: i64,
    #[serde(default)]
    part: Part,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Part {
    Key,
    #[default]
    Value,
}

pub struct Download {
    pub name: String,
    pub content: Vec<u8>,
}

impl RecordQuery {
    /// Reads the first record from the offset on.
    fn read<T>(&self, admin: &mut Admin, take: impl Fn(Record<'_>) -> T) -> Result<T, ApiError> {
        let topics = std::slice::from_ref(&self.topic);
        let partition = select_partitions(admin, topics, &[self.partition])?.remove(0);
        let level = IsolationLevel::ReadUncommitted;
        let found = record_from(admin, partition, self.offset, level, take)?;
        let (topic, partition, offset) = (&self.topic, self.partition, self.offset);
        let why = || format!("{topic}-{partition} has no record at offset {offset} or later.");
        found.ok_or_else(|| ApiError::not_found(why()))
    }
}

pub fn show(user: &User, query: &RecordQuery) -> Result<Value, ApiError> {
    user.with_admin(|admin| query.read(admin, |record| Excerpt::ALONE.of(&record)))
}

pub fn download(user: &User, query: &RecordQuery) -> Result<Download, ApiError> {
    let take = |record: Record<'_>| {
        let (part, content) = match query.part {
            Part::Key => ("key", record.key()),
            Part::Value => ("value", record.value()),
        };
        // A topic's name has only letters, digits and `._-`, so it is safe in a header.
        let name = format!(
            "{}-{}-{}.{part}",
            query.topic, query.partition, query.offset
        );
        let content = content
            .filter(|_| record.offset() == query.offset)?
            .to_vec();
        Some(Download { name, content })
    };
    let found = user.with_admin(|admin| query.read(admin, take))?;
    found.ok_or_else(|| ApiError::not_found("the record is gone, or that part of it is null"))
}
