//! Searching records.

use regex::bytes::{Regex, RegexBuilder};

use crate::client::Record;
use crate::protocol::pattern::unusable;

/// The limit on a compiled expression.
const MAX_BYTES: usize = 1 << 20;

/// Matches the records that meet all of its conditions. The default has none.
#[derive(Clone, Debug, Default)]
pub struct RecordFilter {
    anywhere: Vec<Regex>,
    key: Option<Vec<u8>>,
    headers: Vec<(Vec<u8>, Vec<u8>)>,
}

impl RecordFilter {
    /// The key, the value, or a header's name or value must contain `text`. `ignore_case` covers
    /// ASCII letters.
    pub fn containing(self, text: &str, ignore_case: bool) -> Result<Self, String> {
        self.matching(&regex::escape(text), ignore_case)
    }

    /// Like [`Self::containing`], for a regular expression. It is matched against bytes, in linear
    /// time.
    pub fn matching(mut self, expression: &str, ignore_case: bool) -> Result<Self, String> {
        let regex = RegexBuilder::new(expression)
            .unicode(false)
            .case_insensitive(ignore_case)
            .size_limit(MAX_BYTES)
            .build();
        self.anywhere
            .push(regex.map_err(|error| unusable(expression, &error))?);
        Ok(self)
    }

    /// The key must be exactly this.
    pub fn with_key(mut self, key: impl Into<Vec<u8>>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// A header must have exactly this name and value.
    pub fn with_header(mut self, name: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    pub fn matches(&self, record: &Record<'_>) -> bool {
        let has_header = |(name, value): &(Vec<u8>, Vec<u8>)| {
            (record.headers()).any(|it| it.name() == name && it.value() == Some(value))
        };
        let is_found = |regex: &Regex| {
            let headers = record
                .headers()
                .flat_map(|it| [Some(it.name()), it.value()]);
            let parts = [record.value(), record.key()].into_iter().chain(headers);
            parts.flatten().any(|part| regex.is_match(part))
        };
        (self.key.as_ref()).is_none_or(|key| record.key() == Some(key))
            && self.headers.iter().all(has_header)
            && self.anywhere.iter().all(is_found)
    }
}
