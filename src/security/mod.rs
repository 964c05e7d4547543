//! Authentication, authorization and quotas. Nothing here touches a socket, and only [`tls`] reads
//! files.

pub mod acl;
mod client;
pub mod decoy;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
mod listener;
mod principal;
pub mod quota;
pub mod sasl;
pub mod scram;
mod settings;
pub mod tls;

pub use client::ClientSecurity;
pub use listener::{Identity, Listener, ListenerSettings, Listeners, NodeAccess};
pub use principal::Principal;
pub use settings::{Protocol, Secret, SecurityError, SettingLookup, is_unsupported};
