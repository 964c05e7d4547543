//! `--sweep`: one workload for each combination of several settings' values.

use std::str::FromStr;

use super::Workload;
use crate::load::Error;

const MAX_RUNS: usize = 1000;

/// A setting and its values, such as `rate=10k,20k`.
#[derive(Clone, Debug)]
pub struct Sweep {
    pub key: String,
    values: Vec<String>,
}

/// A workload, and the values that it was given, such as `acks=1, rate=10k`.
pub struct SweepCase {
    pub name: String,
    pub workload: Workload,
}

impl FromStr for Sweep {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (key, values) = text.split_once('=').ok_or("expected KEY=A,B,C")?;
        Ok(Self {
            key: key.trim().to_owned(),
            values: values.split(',').map(|it| it.trim().to_owned()).collect(),
        })
    }
}

impl Workload {
    /// Every combination, checked. The last sweep's value changes fastest.
    pub fn swept(self, sweeps: &[Sweep]) -> Result<Vec<SweepCase>, Error> {
        if (sweeps.iter().map(|it| it.values.len())).fold(1, usize::saturating_mul) > MAX_RUNS {
            return Err(Error(format!("a sweep has at most {MAX_RUNS} runs")));
        }
        let mut cases = vec![(Vec::new(), self)];
        for (index, Sweep { key, values }) in sweeps.iter().enumerate() {
            if sweeps[..index].iter().any(|earlier| earlier.key == *key) {
                return Err(Error(format!("{key} is swept twice")));
            }
            for (names, workload) in std::mem::take(&mut cases) {
                for value in values {
                    let mut workload = workload.clone();
                    workload.set(key, value).map_err(Error)?;
                    cases.push(([&names[..], &[format!("{key}={value}")]].concat(), workload));
                }
            }
        }
        let checked = |(names, workload): (Vec<String>, Self)| {
            let name = names.join(", ");
            match workload.check() {
                Ok(()) => Ok(SweepCase { name, workload }),
                Err(fault) if name.is_empty() => Err(Error(fault)),
                Err(fault) => Err(Error(format!("with {name}: {fault}"))),
            }
        };
        cases.into_iter().map(checked).collect()
    }
}
