//! Keys that have no row: those of Kafka's that we do not act on, and misspellings.

use super::security_keys;
use super::table::{self, TOPIC};

/// The broker keys of Kafka 4.4, and those of earlier releases that still linger in files.
const KAFKA_KEYS: &str = include_str!("kafka_keys.txt");

/// Longer than any key, and than any value that is worth repeating in a message.
const EXCERPT_BYTES: usize = 120;

fn kafka_keys() -> impl Iterator<Item = &'static str> {
    KAFKA_KEYS.lines()
}

pub(super) fn is_kafkas(key: &str) -> bool {
    key.starts_with("listener.name.") || kafka_keys().any(|known| known == key)
}

/// The known key, Kafka's or ours, that a canonical `key` names, with or without a listener prefix.
pub(super) fn known_name(key: &str) -> Option<&'static str> {
    let is_meant = |name: &&str| key == *name || security_keys::scope_of(key, name).is_some();
    let known = kafka_keys().chain(table::key_names()).filter(is_meant);
    known.max_by_key(|name| name.len())
}

pub(super) fn broker_key_for_topic_key(key: &str) -> Option<&'static str> {
    let setting = TOPIC
        .iter()
        .find(|setting| setting.topic_key == Some(key))?;
    Some(setting.keys().next()?.name)
}

/// The broker key that was probably meant.
pub(super) fn nearest_broker_key(key: &str) -> Option<&'static str> {
    let known = || table::key_names().chain(kafka_keys());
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
