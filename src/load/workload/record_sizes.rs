//! The sizes of a workload's values: one, or a weighted mix.

use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};

use super::values::Size;

const MAX_SIZES: usize = 16;
const MAX_TOTAL_WEIGHT: u64 = 100_000;

/// Such as `1KiB`, or `9x100+1x10KiB` for nine values of 100 bytes to each of 10 KiB.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecordSizes(Vec<WeightedSize>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::load) struct WeightedSize {
    pub weight: u64,
    pub bytes: u64,
}

impl RecordSizes {
    pub(in crate::load) fn all(&self) -> &[WeightedSize] {
        &self.0
    }

    pub(in crate::load) fn is_mixed(&self) -> bool {
        self.0.len() > 1
    }

    pub(in crate::load) fn mean_bytes(&self) -> f64 {
        let total: f64 = self
            .0
            .iter()
            .map(|it| it.weight as f64 * it.bytes as f64)
            .sum();
        total / self.0.iter().map(|it| it.weight as f64).sum::<f64>()
    }

    pub(in crate::load) fn min_bytes(&self) -> u64 {
        self.0
            .iter()
            .fold(u64::MAX, |least, it| least.min(it.bytes))
    }

    pub(in crate::load) fn max_bytes(&self) -> u64 {
        self.0.iter().fold(0, |most, it| most.max(it.bytes))
    }
}

impl From<Size> for RecordSizes {
    fn from(Size(bytes): Size) -> Self {
        Self(vec![WeightedSize { weight: 1, bytes }])
    }
}

impl FromStr for RecordSizes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bad = || format!("`{text}` is not a mix such as 9x100+1x10KiB");
        let weighted = |part: &str| {
            let (weight, size) = part.split_once(['x', '×']).unwrap_or(("1", part));
            let weight = weight.trim().parse().ok();
            Ok(WeightedSize {
                weight: weight
                    .filter(|it| (1..=MAX_TOTAL_WEIGHT).contains(it))
                    .ok_or_else(bad)?,
                bytes: size.trim().parse::<Size>()?.0,
            })
        };
        let sizes = text
            .split('+')
            .map(weighted)
            .collect::<Result<Vec<_>, String>>()?;
        if sizes.len() > MAX_SIZES
            || sizes.iter().map(|it| it.weight).sum::<u64>() > MAX_TOTAL_WEIGHT
        {
            return Err(format!(
                "a mix has at most {MAX_SIZES} sizes, whose weights add up to at most {MAX_TOTAL_WEIGHT}"
            ));
        }
        Ok(Self(sizes))
    }
}

impl fmt::Display for RecordSizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self
            .0
            .iter()
            .map(|it| format!("{}x{}", it.weight, it.bytes));
        f.write_str(&Vec::from_iter(parts).join("+"))
    }
}

impl Serialize for RecordSizes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0[..] {
            [only] => serializer.serialize_u64(only.bytes),
            _ => serializer.collect_str(self),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mix_has_weights_and_one_size_needs_none() {
        let mix: RecordSizes = "9x100 + 1KiB".parse().unwrap();
        assert_eq!(
            (mix.to_string(), mix.mean_bytes()),
            ("9x100+1x1024".into(), 192.4)
        );
        assert_eq!("2k".parse(), Ok(RecordSizes::from(Size(2048))));
        for text in [
            "",
            "0x100",
            "100+",
            "x100",
            "1.5x100",
            "100,200",
            "100000x20+1x30",
        ] {
            assert!(text.parse::<RecordSizes>().is_err(), "{text}");
        }
    }
}
