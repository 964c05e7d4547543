//! Finding topics by name, and the name that was probably meant.

use std::collections::BTreeSet;

use crate::client::{Admin, Error, ErrorKind, TopicInfo, TopicPartition};
use crate::protocol::ErrorCode;
use crate::protocol::pattern::Pattern;

/// Longer than any topic's name. It bounds the quadratic cost of a comparison.
const MAX_NAME_BYTES: usize = 255;

/// The candidate that `name` is probably a typo of, or else the shortest that contains it.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = Some(name.to_lowercase()).filter(|it| it.len() <= MAX_NAME_BYTES)?;
    let max_distance = (typed.len() / 3).clamp(1, 4);
    let distance = |candidate: &str| {
        let candidate = candidate.to_lowercase();
        let extra = candidate.len().abs_diff(typed.len());
        let as_typo = (extra <= max_distance).then(|| strsim::osa_distance(&typed, &candidate));
        let as_part = || (typed.len() >= 3 && candidate.contains(&typed)).then_some(extra);
        as_typo.filter(|it| *it <= max_distance).or_else(as_part)
    };
    let others = candidates.into_iter().filter(|it| *it != name);
    let (_, nearest) = others.filter_map(|it| Some((distance(it)?, it))).min()?;
    Some(nearest)
}

/// If `error` says that the topic, group or transactional id `name` does not exist, adds the nearest one that does.
pub fn with_nearest(admin: &mut Admin, name: &str, error: Error) -> Error {
    let known = match error.refused_with() {
        Some(ErrorCode::UnknownTopicOrPartition) => {
            (admin.topics()).map(|all| all.into_iter().map(|topic| topic.name).collect())
        }
        Some(ErrorCode::GroupIdNotFound) => admin.groups(),
        Some(ErrorCode::TransactionalIdNotFound) => {
            (admin.transactions(&[])).map(|all| all.into_iter().map(|it| it.id).collect())
        }
        _ => return error,
    };
    match nearest(name, known.iter().flatten().map(String::as_str)) {
        Some(meant) => error.with_hint(format_args!("did you mean {meant}?")),
        None => error,
    }
}

/// One topic. If it does not exist, the error names the nearest that does.
pub fn find_topic(admin: &mut Admin, name: &str) -> Result<TopicInfo, Error> {
    (admin.topic(name)).map_err(|error| with_nearest(admin, name, error))
}

/// All partitions of `topics`, or if `numbers` has any, those. In order, and each once. It fails if
/// one does not exist.
pub fn select_partitions(
    admin: &mut Admin,
    topics: &[String],
    numbers: &[i32],
) -> Result<Vec<TopicPartition>, Error> {
    let found = admin.topics_named(topics.iter().map(String::as_str))?;
    let mut selected = BTreeSet::new();
    for name in topics {
        let count = match found.get(name) {
            Some(topic) => topic.partitions.len(),
            // For its error.
            None => find_topic(admin, name)?.partitions.len(),
        };
        let all = 0..count as i32;
        if let Some(&missing) = numbers.iter().find(|number| !all.contains(number)) {
            return Err(Error::no_such_partition(name, missing, count));
        }
        let wanted = all.filter(|number| numbers.is_empty() || numbers.contains(number));
        selected.extend(wanted.map(|number| TopicPartition::new(name, number)));
    }
    Ok(selected.into_iter().collect())
}

/// The topics whose whole names match one of the regular expressions, in order and without the
/// cluster's own. It fails if there is none.
pub fn matching_topics(admin: &mut Admin, patterns: &[String]) -> Result<Vec<String>, Error> {
    let refuse = |why| Error::new(ErrorKind::Config, why);
    let compiled: Result<Vec<_>, _> = patterns.iter().map(|text| Pattern::new(text)).collect();
    let compiled = compiled.map_err(refuse)?;
    let topics = admin.topics()?.into_iter().filter(|topic| !topic.internal);
    let mut names = Vec::from_iter(topics.map(|topic| topic.name));
    names.retain(|name| compiled.iter().any(|pattern| pattern.matches(name)));
    if names.is_empty() {
        return Err(refuse(format!(
            "no topic matches {}; a regular expression must match the whole name, as orders.* does",
            patterns.join(" or ")
        )));
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_likely_name_is_offered() {
        let offer = |name| nearest(name, ["orders", "orders-retry", "prod.payments.v1", "a"]);
        assert_eq!(offer("ordres"), Some("orders"));
        assert_eq!(offer("ORDERS"), Some("orders"));
        assert_eq!(offer("orders_retry"), Some("orders-retry"));
        assert_eq!(offer("payments"), Some("prod.payments.v1"));
        assert_eq!(offer("invoices"), None);
    }
}
