//! Kafka's broker and topic settings. The only I/O is reading what the settings name.
//!
//! [`table`] has one row per setting that Hayase acts on, and `no_effect` one for each other key of
//! Kafka's. The typed structs, the validation, DescribeConfigs and the
//! manual's tables are all generated from those rows. [`open`] reads the static
//! settings, `dynamic` validates changes at run time, and `layers` decides which value wins.

mod access;
mod addresses;
mod container;
mod describe;
mod directories;
mod dynamic;
mod entries;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
mod group;
mod kafka_variables;
mod layers;
mod list;
mod listeners;
mod load;
mod no_effect;
mod node;
mod properties;
mod protective;
mod providers;
mod resolved;
mod rows;
mod security;
mod security_keys;
mod setting;
mod share;
mod super_users;
mod table;
#[cfg(test)]
mod tests;
mod throttled;
mod tiering;
mod unknown;
mod unsupported;
mod values;
mod voters;

#[cfg(feature = "cli")]
pub use container::{CONTAINER_HTTP_ADDRESS, is_inherited};
pub use describe::ConfigDescription;
pub use dynamic::{ConfigScope, Edit, InvalidConfig};
#[cfg(feature = "cli")]
pub use entries::CLIENT_VARIABLES;
pub use group::GroupConfig;
pub use layers::{Layers, Overrides};
pub use listeners::Endpoint;
#[cfg(feature = "cli")]
pub use load::environment;
#[cfg(any(test, feature = "unstable-internals"))]
pub use load::load;
pub use load::{Loaded, Sources, open};
pub use properties::read_properties;
pub use providers::{Providers, is_unresolved, is_wholly_unresolved};
pub use rows::may_be_secret;
pub use setting::ValueType;
pub use share::{ShareConfig, ShareOffsetReset};
pub use table::{
    AUTO_REBALANCE, BrokerConfig, CREATION_RATE, DRAINED_BROKERS, MAX_CONNECTIONS, TopicConfig,
};
pub use tiering::{RESTORE_FROM_KEY, Retention};
pub use unknown::{nearest, unprefixed};
#[cfg(any(test, feature = "unstable-internals"))]
pub use values::CleanupPolicy;
pub use values::IoMode;
