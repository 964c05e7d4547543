//! Sorts reports into sets of repeated runs, and sums each figure up over a set.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::Hash;

use serde::Serialize;

use super::Report;
use super::statistics::{median, ratio_interval, spread};

pub(super) type Settings = BTreeMap<String, String>;

/// In the order of their first occurrence.
pub(super) fn distinct<T: Clone + Eq + Hash>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = HashSet::new();
    values
        .into_iter()
        .filter(|it| seen.insert(it.clone()))
        .collect()
}

/// The items of each key, in the order of the keys' first occurrence.
pub(super) fn grouped<K: Clone + Eq + Hash, T>(
    items: impl IntoIterator<Item = (K, T)>,
) -> Vec<(K, Vec<T>)> {
    let (mut places, mut groups) = (HashMap::new(), Vec::<(K, Vec<T>)>::new());
    for (key, item) in items {
        let place = *places.entry(key.clone()).or_insert(groups.len());
        match groups.get_mut(place) {
            Some((_, group)) => group.push(item),
            None => groups.push((key, vec![item])),
        }
    }
    groups
}

/// For each report, its values of the settings in which the reports of its workload differ.
fn differing_settings(reports: &[&Report]) -> Vec<Settings> {
    let mut all = Vec::from_iter(reports.iter().map(|it| it.flat_settings()));
    let by_workload = reports
        .iter()
        .enumerate()
        .map(|(index, it)| (&it.workload, index));
    for (_, indexes) in grouped(by_workload) {
        let mut keys = distinct(indexes.iter().flat_map(|it| all[*it].keys().cloned()));
        keys.retain(|key| {
            // A result of an earlier version lacks the newer settings, which is no difference.
            let is_optional = key.contains('.') || key == "payload-file";
            let values = indexes.iter().map(|it| all[*it].get(key));
            distinct(values.filter(|it| is_optional || it.is_some())).len() > 1
        });
        for index in indexes {
            // The limit on bytes follows the free space.
            all[index].retain(|key, _| keys.contains(key) && key != "max-bytes");
        }
    }
    all
}

pub(super) fn in_words(settings: &Settings) -> String {
    Vec::from_iter(settings.iter().map(|(key, value)| format!("{key}={value}"))).join(", ")
}

/// The runs that did not fail of one workload, with the same settings and name, in the order given.
pub(super) struct Runs<'a> {
    pub workload: &'a str,
    /// Only those that differ within the workload.
    pub settings: Settings,
    pub name: &'a str,
    pub reports: Vec<&'a Report>,
}

impl<'a> Runs<'a> {
    /// By workload, then by settings, and then by name.
    pub fn sort(
        reports: impl IntoIterator<Item = &'a Report>,
        name: fn(&Report) -> &str,
    ) -> Vec<Self> {
        let reports = Vec::from_iter(reports.into_iter().filter(|it| it.failure().is_none()));
        let settings = differing_settings(&reports);
        let by_workload = (reports.into_iter().zip(settings))
            .map(|(it, settings)| (it.workload.as_str(), (settings, it)));
        let mut sets = Vec::new();
        for (workload, runs) in grouped(by_workload) {
            for (settings, runs) in grouped(runs) {
                for (name, reports) in grouped(runs.into_iter().map(|it| (name(it), it))) {
                    let settings = settings.clone();
                    sets.push(Self {
                        workload,
                        settings,
                        name,
                        reports,
                    });
                }
            }
        }
        sets
    }

    /// The workload and its settings.
    pub fn case(&self) -> String {
        match self.settings.is_empty() {
            true => self.workload.to_owned(),
            false => format!("{} ({})", self.workload, in_words(&self.settings)),
        }
    }

    /// `None` if no run has a value.
    pub fn figure(
        &self,
        base: Option<&Self>,
        value: impl Fn(&Report) -> Option<f64>,
    ) -> Option<Figure> {
        let values = |runs: &Self| Vec::from_iter(runs.reports.iter().filter_map(|it| value(it)));
        let (own, base) = (values(self), base.map(values).unwrap_or_default());
        let middle = median(&own)?;
        Some(Figure {
            median: middle,
            range: own.iter().fold((middle, middle), |(low, high), it| {
                (it.min(low), it.max(high))
            }),
            spread: spread(&own),
            ratio: median(&base).filter(|it| *it > 0.0).map(|it| middle / it),
            interval: ratio_interval(&base, &own),
        })
    }
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct Figure {
    pub median: f64,
    pub range: (f64, f64),
    pub spread: Option<f64>,
    /// To the base, with its 95% interval.
    pub ratio: Option<f64>,
    pub interval: Option<(f64, f64)>,
}

/// The cells of a figure, which are empty where it has no such part.
pub(super) mod cell {
    use super::super::{amount, percent};
    use super::Figure;

    pub fn median(figure: Option<Figure>) -> String {
        figure.map(|it| amount(it.median)).unwrap_or_default()
    }

    pub fn spread(figure: Option<Figure>) -> String {
        let share = figure.and_then(|it| it.spread);
        share
            .map(|it| format!("±{}", percent(it)))
            .unwrap_or_default()
    }

    pub fn ratio(figure: Option<Figure>) -> String {
        let ratio = figure.and_then(|it| it.ratio);
        ratio.map(|it| format!("{it:.2}")).unwrap_or_default()
    }

    pub fn interval(figure: Option<Figure>) -> String {
        let interval = figure.and_then(|it| it.interval);
        interval
            .map(|(low, high)| format!("{low:.2} to {high:.2}"))
            .unwrap_or_default()
    }
}

/// Says which runs failed, and on what hardware all were made.
pub(super) fn remarks_on<'a>(reports: impl Iterator<Item = &'a Report> + Clone) -> Vec<String> {
    let of_reading = reports.clone().filter(|it| it.drains_backlog);
    let of_reading = of_reading.map(|it| {
        format!(
            "The rates and costs of {} are those of reading.",
            it.workload
        )
    });
    let failures = reports.clone().filter_map(|it| {
        Some(format!(
            "Left out: a run of {} on {}: {}.",
            it.workload,
            it.label,
            it.failure()?
        ))
    });
    let missed = reports
        .clone()
        .filter(|it| it.missed_rate.is_some() && it.failure().is_none());
    let missed =
        missed.map(|it| format!("A run of {} on {} missed its rate.", it.workload, it.label));
    let hardware = reports.map(|it| format!("Hardware: {}.", it.hardware));
    distinct(of_reading.chain(failures).chain(missed).chain(hardware))
}
