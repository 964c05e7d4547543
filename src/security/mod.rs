//! Authentication, authorization and quotas. Only [`oauth`] opens a socket, and the only files read are
//! those that settings name.

pub mod acl;
mod client;
pub mod decoy;
mod files;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
mod listener;
pub mod oauth;
mod principal;
pub mod quota;
pub mod sasl;
pub mod scram;
mod settings;
pub mod tls;

pub use client::ClientSecurity;
pub use listener::{
    Identity, Listener, ListenerSettings, Listeners, MechanismSettings, NodeAccess, NodeLogin,
};
pub use principal::Principal;
pub use settings::{
    Protocol, Secret, SecurityError, SettingLookup, UNSUPPORTED_REASON, is_unsupported,
};
