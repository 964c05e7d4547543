//! Prepares text for terminals, logs and metric labels. Escaped text from another program can
//! neither send terminal control sequences nor forge a log line.

use std::fmt::Display;

/// Control characters, line separators, and bidirectional text controls.
pub fn is_unsafe(letter: char) -> bool {
    letter.is_control()
        || matches!(
            letter,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        )
}

/// Replaces each unsafe character with its Rust escape sequence. This is idempotent.
pub fn escaped(text: impl Display) -> String {
    escaped_except(&text.to_string(), &[])
}

/// Like [`escaped`], but leaves `kept` alone, such as intended line breaks or tabs.
pub fn escaped_except(text: &str, kept: &[char]) -> String {
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        if is_unsafe(letter) && !kept.contains(&letter) {
            safe.extend(letter.escape_default());
        } else {
            safe.push(letter);
        }
    }
    safe
}

/// `NotLeader` becomes `not leader`, if the separator is a space.
pub fn lower_words(camel_case: &str, separator: char) -> String {
    let mut words = String::new();
    for letter in camel_case.chars() {
        if letter.is_ascii_uppercase() && !words.is_empty() {
            words.push(separator);
        }
        words.push(letter.to_ascii_lowercase());
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped() {
        let safe = escaped("早瀬\u{1b}]0;x\u{7}\r\n\u{7f}\u{9b}\u{200f}\u{2028}\u{202e}");
        let expected = r"早瀬\u{1b}]0;x\u{7}\r\n\u{7f}\u{9b}\u{200f}\u{2028}\u{202e}";
        assert_eq!(safe, expected);
        assert_eq!(escaped(&safe), safe);
        assert_eq!(escaped_except("a\n\rb", &['\n']), "a\n\\rb");
    }
}
