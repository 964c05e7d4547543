//! The bottleneck of a run.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Limit {
    /// The fixed rate was met.
    Rate,
    #[default]
    Broker,
    Generator,
    Disk,
}

impl Limit {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Rate => "rate",
            Self::Broker => "broker",
            Self::Generator => "generator",
            Self::Disk => "disk",
        }
    }
}
