//! The replicas of a topic that a replication throttle covers.

use super::list::items;
use crate::protocol::NodeId;

/// `*`, or a list of `PARTITION:BROKER`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ThrottledReplicas {
    All,
    /// Sorted.
    Listed(Vec<(i32, NodeId)>),
}

impl ThrottledReplicas {
    pub(super) fn parse(value: &str) -> Option<Self> {
        if items(value).eq(["*"]) {
            return Some(Self::All);
        }
        let number = |text: &str| text.parse().ok().filter(|number| *number >= 0);
        let replica = |item: &str| {
            let (index, node) = item.split_once(':')?;
            Some((number(index)?, NodeId(number(node)?)))
        };
        let mut listed = items(value).map(replica).collect::<Option<Vec<_>>>()?;
        listed.sort_unstable();
        Some(Self::Listed(listed))
    }

    pub fn contains(&self, index: i32, node: NodeId) -> bool {
        match self {
            Self::All => true,
            Self::Listed(listed) => listed.binary_search(&(index, node)).is_ok(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_names_partitions_and_brokers_or_everything() {
        let covers = |value| Some(ThrottledReplicas::parse(value)?.contains(0, NodeId(2)));
        assert_eq!(["*", "3:1, 0:2"].map(covers), [Some(true); 2]);
        assert_eq!(["", "2:0"].map(covers), [Some(false); 2]);
        assert_eq!(["0", "0:-2", "*,0:2", "a:b"].map(covers), [None; 4]);
    }
}
