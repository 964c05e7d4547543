//! What coordinators report to the metrics.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CoordinatorEvent {
    Rebalanced(GroupType, RebalanceCause),
    /// A member was removed for a timeout.
    MemberExpired,
    /// The decision is stored. The markers are yet to be written.
    TransactionCommitted,
    TransactionAborted,
    /// `TransactionAborted` follows.
    TransactionTimedOut,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupType {
    Classic,
    Consumer,
    Share,
}

impl GroupType {
    pub const ALL: [Self; 3] = [Self::Classic, Self::Consumer, Self::Share];

    /// As in ListGroups.
    pub fn name(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Consumer => "consumer",
            Self::Share => "share",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RebalanceCause {
    Joined,
    /// A member of a classic group asked for a rebalance, with the same subscription.
    Rejoined,
    Left,
    Expired,
    Subscription,
    /// The subscribed topics or their partitions have changed.
    Topics,
    Other,
}

impl RebalanceCause {
    pub const ALL: [Self; 7] = [
        Self::Joined,
        Self::Rejoined,
        Self::Left,
        Self::Expired,
        Self::Subscription,
        Self::Topics,
        Self::Other,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Joined => "joined",
            Self::Rejoined => "rejoined",
            Self::Left => "left",
            Self::Expired => "expired",
            Self::Subscription => "subscription",
            Self::Topics => "topics",
            Self::Other => "other",
        }
    }
}
