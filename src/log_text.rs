//! Fits text that a client chose into a line of the log: bounded in length, and in quotes, so that it
//! cannot pass for the broker's own words.

use std::borrow::Cow;
use std::fmt::{Display, Write};

/// Longer than any topic's name.
const MAX_TEXT_BYTES: usize = 255;
const MAX_LISTED: usize = 32;

/// As much of `text` as a line shows.
pub fn start_of(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

/// `text`, or its start and `...`.
pub fn shortened(text: &str) -> Cow<'_, str> {
    match start_of(text) {
        start if start.len() < text.len() => format!("{start}...").into(),
        whole => whole.into(),
    }
}

/// [`shortened`], in quotes, with quotes and unprintable characters escaped.
pub fn quoted(text: &str) -> String {
    format!("{:?}", shortened(text))
}

/// The first items, separated by commas, and the number of the others.
pub fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    let (mut items, mut list) = (items.into_iter().fuse(), String::new());
    for item in items.by_ref().take(MAX_LISTED) {
        let separator = if list.is_empty() { "" } else { ", " };
        _ = write!(list, "{separator}{item}");
    }
    match items.count() {
        0 => list,
        more => format!("{list} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_and_lists_are_bounded() {
        assert_eq!(quoted("早\"\n\u{202e}"), r#""早\"\n\u{202e}""#);
        assert_eq!(shortened(&"é".repeat(200)), "é".repeat(127) + "...");
        assert_eq!(listed(1..4), "1, 2, 3");
        assert!(listed(0..100).ends_with("30, 31 and 68 more"));
    }
}
