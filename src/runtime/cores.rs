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
    /// For each shard of a broker, the core to pin it to. `limit` caps the default count.
    ///
    /// Fewer shards than cores are left to the kernel's scheduler, unless a list names theirs. Otherwise
    /// all brokers on a host would take its first cores.
    pub fn place_shards(
        &self,
        allowed: &[usize],
        limit: usize,
    ) -> Result<Vec<Option<usize>>, String> {
        let mut cores = self.resolve(allowed)?;
        if *self == Self::All {
            cores.truncate(limit);
        }
        let is_pinned = matches!(self, Self::List(_)) || cores.len() == allowed.len();
        Ok((cores.into_iter().map(|core| is_pinned.then_some(core))).collect())
    }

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
    fn shards_follow_the_quota_and_are_pinned_only_to_all_cores_or_to_a_list() {
        let place = |cores: CoreSelection, quota| cores.place_shards(&[2, 3, 6], quota).unwrap();
        assert_eq!(place(CoreSelection::All, 3), [2, 3, 6].map(Some));
        assert_eq!(place(CoreSelection::All, 2), [None, None]);
        assert_eq!(place(CoreSelection::Count(1), 3), [None]);
        assert_eq!(place(CoreSelection::Count(3), 1), [2, 3, 6].map(Some));
        assert_eq!(place(CoreSelection::List(vec![3, 6]), 1), [3, 6].map(Some));
    }

    #[test]
    fn cores_that_are_not_there_are_refused() {
        for text in ["0", "4", "0-1", "3-2", "", "two", "2,", "-1", "2-99999999"] {
            assert!(cores(text).is_err(), "{text}");
        }
    }
}
