//! Keys that have no row: misspellings, and those of plug-ins.

use super::{rows, security_keys};

/// Longer than any key, and than any value that is worth repeating in a message.
const EXCERPT_BYTES: usize = 120;

/// Whether this canonical key is a broker's setting, or is meant as a listener's.
pub(super) fn is_setting(key: &str) -> bool {
    key.starts_with(security_keys::PREFIX) || rows::find(key).is_some()
}

/// The known key, Kafka's or ours, that a canonical `key` names, with or without a listener prefix.
pub(super) fn known_name(key: &str) -> Option<&'static str> {
    let is_meant = |name: &&str| key == *name || security_keys::scope_of(key, name).is_some();
    let known = rows::key_names().filter(is_meant);
    known.max_by_key(|name| name.len())
}

pub(super) fn broker_key_for_topic_key(key: &str) -> Option<&'static str> {
    let (_, setting) = rows::of_topics().find(|(name, _)| *name == key)?;
    Some(setting.keys().next()?.name)
}

/// The broker key that was probably meant.
pub(super) fn nearest_broker_key(key: &str) -> Option<&'static str> {
    let known = rows::key_names;
    let bare = unprefixed(key);
    (broker_key_for_topic_key(&bare))
        .or_else(|| known().find(|name| *name == bare))
        .or_else(|| nearest(key, known()))
}

/// The first of the closest candidates, if it is close enough to be a typo.
pub fn nearest(key: &str, candidates: impl Iterator<Item = &'static str>) -> Option<&'static str> {
    let key = normalized(excerpt(key));
    let max_distance = (key.len() / 5).clamp(1, 4);
    candidates
        .filter(|candidate| candidate.len().abs_diff(key.len()) <= max_distance)
        .map(|candidate| (strsim::osa_distance(&key, candidate), candidate))
        .min_by_key(|&(distance, _)| distance)
        .filter(|&(distance, _)| distance <= max_distance)
        .map(|(_, candidate)| candidate)
}

/// In lower case, with dots between the words.
pub(super) fn normalized(key: &str) -> String {
    key.to_lowercase().replace(['_', '-'], ".")
}

/// [`normalized`], and without the prefix that variables and frameworks put in front of a key.
pub fn unprefixed(key: &str) -> String {
    let key = normalized(key);
    let words = Vec::from_iter(key.split('.').filter(|word| !word.is_empty()));
    match &words[..] {
        ["kafka", "cfg", rest @ ..] | ["kafka" | "hayase", rest @ ..] | rest => rest.join("."),
    }
}

/// A bounded prefix of untrusted text, for a message.
pub(super) fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(EXCERPT_BYTES)]
}
