//! Filters, sorts and pages a list, so that a browser gets one screen of it however long it is.

use std::cmp::Reverse;

use serde::Deserialize;
use serde_json::{Value, json};

use super::error::ApiError;

const PAGE_ROWS: usize = 50;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ListQuery {
    /// Words that a row's text must all contain, in any case.
    pub filter: String,
    /// A column, after a minus sign for descending order. Ties keep the list's own order.
    pub sort: Option<String>,
    /// From 1. One past the end gives the last.
    pub page: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum SortKey<'a> {
    /// An unknown number is the lowest.
    Number(Option<i64>),
    /// Rows that are flagged rank above all others.
    Flagged(bool, Option<i64>),
    Text(&'a str),
}

impl SortKey<'_> {
    pub fn of(number: impl TryInto<i64>) -> Self {
        Self::Number(number.try_into().ok())
    }
}

pub trait Row {
    /// What the filter searches.
    fn text(&self) -> String;

    /// `None` if the list cannot be sorted by this column.
    fn sort_key(&self, column: &str) -> Option<SortKey<'_>>;

    fn to_json(&self) -> Value;
}

impl ListQuery {
    pub fn select<'a, R: Row + 'a>(
        &self,
        rows: impl IntoIterator<Item = &'a R>,
    ) -> Result<Value, ApiError> {
        self.select_pages_of(PAGE_ROWS, rows)
    }

    pub fn select_pages_of<'a, R: Row + 'a>(
        &self,
        page_rows: usize,
        rows: impl IntoIterator<Item = &'a R>,
    ) -> Result<Value, ApiError> {
        let (mut rows, filter) = (Vec::from_iter(rows), self.filter.to_lowercase());
        if !filter.is_empty() {
            rows.retain(|row| {
                let text = row.text().to_lowercase();
                filter.split_whitespace().all(|word| text.contains(word))
            });
        }
        if let Some(sort) = &self.sort {
            let column = sort.strip_prefix('-').unwrap_or(sort);
            if rows
                .first()
                .is_some_and(|row| row.sort_key(column).is_none())
            {
                return Err(ApiError::invalid(format!("cannot sort by {column}")));
            }
            match sort.starts_with('-') {
                true => rows.sort_by_cached_key(|&row| Reverse(row.sort_key(column))),
                false => rows.sort_by_cached_key(|&row| row.sort_key(column)),
            }
        }
        let pages = rows.len().div_ceil(page_rows).max(1);
        let page = self.page.clamp(1, pages);
        let shown = rows.iter().skip((page - 1) * page_rows).take(page_rows);
        let shown: Value = shown.map(|row| row.to_json()).collect();
        Ok(json!({"rows": shown, "total": rows.len(), "page": page, "pages": pages}))
    }
}
