//! Checks of what the page sends, where several handlers need them.

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::client::Position;
use crate::console::error::ApiError;
use crate::tools::filter::RecordFilter;
use crate::tools::values::parse_position;

/// The most that a string of Kafka's protocol holds. A broker answers more by disconnecting.
const MAX_STRING_BYTES: usize = i16::MAX as usize;
const MAX_SEARCH_BYTES: usize = 1000;

/// For a field that goes into a request to a broker.
pub fn short<'de, D: Deserializer<'de>>(field: D) -> Result<String, D::Error> {
    short_or_null(field)?.ok_or_else(|| D::Error::custom("expected a string"))
}

pub fn short_or_null<'de, D: Deserializer<'de>>(field: D) -> Result<Option<String>, D::Error> {
    match Option::<String>::deserialize(field)? {
        Some(text) if text.len() > MAX_STRING_BYTES => Err(D::Error::custom(format!(
            "a name, a setting or the headers may have {MAX_STRING_BYTES} bytes"
        ))),
        text => Ok(text),
    }
}

pub fn search_filter(search: Option<&str>) -> Result<RecordFilter, ApiError> {
    match search.unwrap_or_default() {
        "" => Ok(RecordFilter::default()),
        text if text.len() > MAX_SEARCH_BYTES => Err(ApiError::invalid(format!(
            "a search may have {MAX_SEARCH_BYTES} bytes"
        ))),
        text => (RecordFilter::default().containing(text, true)).map_err(ApiError::invalid),
    }
}

pub fn parse_offset(text: &str) -> Result<i64, ApiError> {
    match parse_position(text) {
        Ok(Position::Offset(offset)) => Ok(offset),
        _ => Err(ApiError::invalid(
            "an offset is a whole number, such as 1200",
        )),
    }
}
