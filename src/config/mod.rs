//! Kafka's broker and topic settings. No I/O, but for key stores and what placeholders name.
//!
//! [`table`] has one row per setting. The typed structs, the checks, DescribeConfigs and the
//! manual all come from those rows.

mod access;
mod dynamic;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
mod kafka_variables;
mod layers;
mod listeners;
mod load;
mod node;
mod properties;
mod protective;
mod providers;
mod security;
mod setting;
mod table;
#[cfg(test)]
mod tests;
mod throttled;
mod unknown;
mod values;
mod voters;

pub use dynamic::{Edit, InvalidConfig, Scope};
pub use kafka_variables::key_of_kafka_variable;
pub use layers::{ConfigDescription, Layers, Overrides};
pub use listeners::Endpoint;
pub use load::{Sources, load};
pub use properties::read_properties;
pub use providers::{Providers, is_unresolved, is_wholly_unresolved};
pub use setting::ValueType;
pub use table::{BrokerConfig, TopicConfig};
pub use unknown::{nearest, unprefixed};
#[cfg(any(test, feature = "unstable-internals"))]
pub use values::CleanupPolicy;
pub use values::IoMode;
