//! The authenticated name of a peer.

use std::fmt;
use std::sync::Arc;

const ANONYMOUS: &str = "ANONYMOUS";

/// A user, as ACLs and quotas know it.
// The anonymous principal is `None`, so that shards share no reference count for it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Principal(Option<Arc<str>>);

impl Principal {
    /// Whoever has not authenticated.
    pub fn anonymous() -> Self {
        Self(None)
    }

    pub fn user(name: impl Into<Arc<str>>) -> Self {
        Self(Some(name.into()).filter(|name| &**name != ANONYMOUS))
    }

    pub fn name(&self) -> &str {
        self.0.as_deref().unwrap_or(ANONYMOUS)
    }

    pub fn is_anonymous(&self) -> bool {
        self.0.is_none()
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "User:{}", self.name())
    }
}
