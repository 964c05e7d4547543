//! A client's regular expression, in RE2's syntax, which has to match a whole name.
//!
//! Matching takes time linear in the name, and the compiled form is bounded. Patterns match
//! bytes, so the Unicode tables are left out of the binary.

use std::fmt::Display;

use regex::bytes::{Regex, RegexBuilder};

/// The limit on the compiled expression, and separately on the DFA cache.
const MAX_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Pattern(Regex);

impl Pattern {
    /// The error is a message for the client.
    pub fn new(text: &str) -> Result<Self, String> {
        let translated = translate(text).map_err(|why| unusable(text, &why))?;
        let regex = RegexBuilder::new(&format!("^(?:{translated})$"))
            .unicode(false)
            .size_limit(MAX_BYTES)
            .dfa_size_limit(MAX_BYTES)
            .build();
        regex.map(Self).map_err(|error| unusable(text, &error))
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.is_match(name.as_bytes())
    }
}

/// Says on one line why the expression `text` was refused.
pub fn unusable(text: &str, why: &dyn Display) -> String {
    // The library's message repeats the whole expression before its last line.
    let why = why.to_string();
    let why = why.lines().last().unwrap_or_default();
    let why = why.trim_start_matches("error: ");
    format!("`{text:.200}` is not a usable regular expression: {why}")
}

/// Rewrites what RE2 and the `regex` crate read differently: quoting with `\Q`, and the characters
/// that only the crate takes for operators inside brackets.
fn translate(text: &str) -> Result<String, &'static str> {
    let mut out = String::with_capacity(text.len());
    let mut rest = text;
    let mut depth = 0usize;
    while !rest.is_empty() {
        if let Some(quoted) = rest.strip_prefix(r"\Q") {
            let (quoted, after) = quoted.split_once(r"\E").unwrap_or((quoted, ""));
            out += &regex::escape(quoted);
            rest = after;
            continue;
        }
        let token = take_token(&mut rest);
        out += token;
        match token {
            "[" => translate_class(&mut rest, &mut out)?,
            "(" => depth += 1,
            // An unmatched parenthesis would close the anchoring group that `new` adds.
            ")" => depth = depth.checked_sub(1).ok_or("unopened group")?,
            _ => {}
        }
    }
    Ok(out)
}

/// Translates a character class. `rest` starts after its opening bracket.
fn translate_class(rest: &mut &str, out: &mut String) -> Result<(), &'static str> {
    if rest.starts_with('^') {
        *out += take_token(rest);
    }
    let literal = |token: &str| match token.starts_with('\\') {
        true => token.to_owned(),
        false => regex::escape(token),
    };
    let mut is_first = true;
    while is_first || !rest.starts_with(']') {
        is_first = false;
        if let Some((name, after)) = rest.strip_prefix("[:").and_then(|it| it.split_once(":]")) {
            *out += &format!("[:{name}:]");
            *rest = after;
            continue;
        }
        let token = take_token(rest);
        if token.is_empty() {
            return Err("unclosed character class");
        }
        *out += &literal(token);
        let is_set = matches!(token, r"\d" | r"\D" | r"\s" | r"\S" | r"\w" | r"\W");
        if !is_set && rest.starts_with('-') && !rest.starts_with("-]") {
            *out += take_token(rest);
            *out += &literal(take_token(rest));
        }
    }
    *out += take_token(rest);
    Ok(())
}

/// One character, or a backslash and the next. Empty at the end.
fn take_token<'a>(rest: &mut &'a str) -> &'a str {
    let count = if rest.starts_with('\\') { 2 } else { 1 };
    let (token, after) = rest.split_at(rest.chars().take(count).map(char::len_utf8).sum());
    *rest = after;
    token
}
