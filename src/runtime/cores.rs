//! Parses `--cores`, and checks it against the cores that the process may use.

use std::str::FromStr;

/// The value of `--cores`: a count such as `2`, or a list such as `0-3,8` or `1-1`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum CoreSelection {
    #[default]
    All,
    Count(usize),
    List(Vec<usize>),
}

impl FromStr for CoreSelection {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bad = || format!("`{text}` is neither a count such as 2 nor a list such as 0-3,8");
        let number = |part: &str| {
            part.trim()
                .parse::<u16>()
                .map(usize::from)
                .map_err(|_| bad())
        };
        if !text.contains([',', '-']) {
            return number(text).and_then(|n| (n > 0).then_some(Self::Count(n)).ok_or_else(bad));
        }
        let mut cores = Vec::new();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let range = number(first)?..=number(last)?;
            if range.is_empty() {
                return Err(bad());
            }
            cores.extend(range);
        }
        cores.sort_unstable();
        cores.dedup();
        Ok(Self::List(cores))
    }
}

impl CoreSelection {
    /// The chosen cores, out of those in `allowed`.
    pub fn resolve(&self, allowed: &[usize]) -> Result<Vec<usize>, String> {
        match self {
            Self::All if allowed.is_empty() => {
                Err("cannot find out which cores are allowed".into())
            }
            Self::All => Ok(allowed.to_vec()),
            Self::Count(0) => Err("at least one core is needed".into()),
            Self::Count(count) => allowed.get(..*count).map(<[_]>::to_vec).ok_or_else(|| {
                format!("{count} cores were asked for, but this process may use only {allowed:?}")
            }),
            Self::List(cores) => match cores.iter().find(|core| !allowed.contains(core)) {
                Some(core) => Err(format!(
                    "core {core} was asked for, but this process may use only {allowed:?}"
                )),
                None => Ok(cores.clone()),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cores(text: &str) -> Result<Vec<usize>, String> {
        text.parse::<CoreSelection>()?.resolve(&[2, 3, 6])
    }

    #[test]
    fn a_count_takes_the_first_allowed_cores_and_a_list_names_them() {
        assert_eq!(cores("2"), Ok(vec![2, 3]));
        assert_eq!(cores("3-3"), Ok(vec![3]));
        assert_eq!(cores("6,2-3,2"), Ok(vec![2, 3, 6]));
    }

    #[test]
    fn cores_that_are_not_there_are_refused() {
        for text in ["0", "4", "0-1", "3-2", "", "two", "2,", "-1", "2-99999999"] {
            assert!(cores(text).is_err(), "{text}");
        }
    }
}
