//! Records as JSON, both ways, without losing a byte.
//!
//! Bytes that are UTF-8 are a string under `key`, `value` or a header's `name`. Any others go under
//! `key_base64`, `value_base64` or `name_base64`. Null stays null.

use std::fmt::Display;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};

use crate::client::{Delivery, Error, Header, Producer, ProducerRecord, Record};

/// A record that owns its bytes. One that was typed may lack a place and a time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OwnedRecord {
    pub topic: Option<String>,
    pub partition: Option<i32>,
    pub offset: Option<i64>,
    pub timestamp_ms: Option<i64>,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    /// Names and values, in order. Names may repeat.
    pub headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

impl From<Record<'_>> for OwnedRecord {
    fn from(record: Record<'_>) -> Self {
        let header = |it: Header<'_>| (it.name().to_vec(), it.value().map(Vec::from));
        Self {
            topic: Some(record.topic().to_owned()),
            partition: Some(record.partition()),
            offset: Some(record.offset()),
            timestamp_ms: Some(record.timestamp_ms()),
            key: record.key().map(Vec::from),
            value: record.value().map(Vec::from),
            headers: record.headers().map(header).collect(),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a key and a value")]
struct RecordJson {
    topic: Option<Value>,
    partition: Option<Value>,
    offset: Option<Value>,
    timestamp_ms: Option<Value>,
    key: Option<Value>,
    key_base64: Option<Value>,
    #[serde(default, deserialize_with = "even_if_null")]
    value: Option<Value>,
    value_base64: Option<Value>,
    headers: Option<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a header with a name and a value")]
struct HeaderJson {
    name: Option<Value>,
    name_base64: Option<Value>,
    value: Option<Value>,
    value_base64: Option<Value>,
}

/// Gives a field its type. serde's own error would have a column, but not the field's name.
fn typed<T: DeserializeOwned>(
    name: impl Display,
    field: Option<Value>,
) -> Result<Option<T>, String> {
    serde_json::from_value(field.unwrap_or_default())
        .map_err(|error| format!("\"{name}\": {error}"))
}

fn even_if_null<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(field).map(Some)
}

impl OwnedRecord {
    /// The object that `hayase consume --json` prints.
    pub fn to_json(&self) -> Map<String, Value> {
        let headers = (self.headers.iter())
            .map(|(name, value)| fields([("name", Some(name)), ("value", value.as_deref())]));
        let mut object = fields([
            ("key", self.key.as_deref()),
            ("value", self.value.as_deref()),
        ]);
        object.extend([
            ("topic".to_owned(), json!(self.topic)),
            ("partition".to_owned(), json!(self.partition)),
            ("offset".to_owned(), json!(self.offset)),
            ("timestamp_ms".to_owned(), json!(self.timestamp_ms)),
            ("headers".to_owned(), headers.collect()),
        ]);
        object
    }

    /// Reads what [`Self::to_json`] wrote. Only the value is required, so that no slip makes a
    /// tombstone, and an unknown field is an error.
    pub fn from_json(text: &[u8]) -> Result<Self, String> {
        // serde would also fill the fields from an array, by position.
        if !text.trim_ascii_start().starts_with(b"{") {
            return Err(
                r#"expected one object on each line, such as {"value":"hello"}"#.to_owned(),
            );
        }
        let json: RecordJson = serde_json::from_slice(text).map_err(|error| {
            let why = error
                .to_string()
                .replace(" at line 1 column ", " at column ");
            match error.is_eof() {
                true => format!("{why}; each object must be on one line, as `jq -c` prints it"),
                false => why,
            }
        })?;
        if json.value.is_none() && json.value_base64.is_none() {
            return Err(r#"there is no "value"; a tombstone has "value":null"#.to_owned());
        }
        let header = |it: HeaderJson| {
            let name = bytes("name", it.name, it.name_base64)?.ok_or("a header has no name")?;
            Ok((name, bytes("value", it.value, it.value_base64)?))
        };
        let headers: Option<Vec<HeaderJson>> = typed("headers", json.headers)?;
        let headers = headers.into_iter().flatten().map(header);
        Ok(Self {
            topic: typed("topic", json.topic)?,
            partition: typed("partition", json.partition)?,
            offset: typed("offset", json.offset)?,
            timestamp_ms: typed("timestamp_ms", json.timestamp_ms)?,
            key: bytes("key", json.key, json.key_base64)?,
            value: bytes("value", json.value, json.value_base64)?,
            headers: headers.collect::<Result<_, String>>()?,
        })
    }

    /// Queues it for `topic`, with its partition and time if it has them.
    pub fn send(&self, producer: &Producer, topic: &str) -> Result<Delivery, Error> {
        let headers = self.headers.iter();
        let headers = Vec::from_iter(headers.map(|(name, it)| Header::raw(name, it.as_deref())));
        let mut record = ProducerRecord::new().headers(&headers);
        record = (self.key.as_ref()).map_or(record, |key| record.key(key));
        record = (self.value.as_ref()).map_or(record, |value| record.value(value));
        record = self.partition.map_or(record, |it| record.partition(it));
        record = self
            .timestamp_ms
            .map_or(record, |it| record.timestamp_ms(it));
        producer.send(topic, record)
    }
}

fn fields(named: [(&str, Option<&[u8]>); 2]) -> Map<String, Value> {
    let field = |(name, bytes): (&str, Option<&[u8]>)| match bytes
        .map(|bytes| str::from_utf8(bytes).map_err(|_| bytes))
        .transpose()
    {
        Ok(text) => (name.to_owned(), json!(text)),
        Err(bytes) => (format!("{name}_base64"), json!(STANDARD.encode(bytes))),
    };
    named.into_iter().map(field).collect()
}

fn bytes(
    name: &str,
    text: Option<Value>,
    base64: Option<Value>,
) -> Result<Option<Vec<u8>>, String> {
    let base64: Option<String> = typed(format_args!("{name}_base64"), base64)?;
    match (text.unwrap_or_default(), base64) {
        (Value::Null, None) => Ok(None),
        (Value::Null, Some(encoded)) => (STANDARD.decode(encoded).map(Some))
            .map_err(|error| format!("\"{name}_base64\" is not base64: {error}")),
        (Value::String(text), None) => Ok(Some(text.into_bytes())),
        (_, Some(_)) => Err(format!("there are both \"{name}\" and \"{name}_base64\"")),
        // Written out again, its numbers and the order of its fields could change.
        _ => Err(format!(
            "\"{name}\" must be a string or null; jq's `tojson` makes a string of other JSON"
        )),
    }
}
