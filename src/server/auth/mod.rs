//! The running broker's side of authentication and authorization. The mechanisms themselves (TLS,
//! SASL and ACL matching) are in `crate::security`.

mod acls;
mod denials;
mod logins;
mod passwords;

pub use acls::{authorize, authorized_topic};
pub use denials::log_denial;
pub use logins::StoredUserLogins;
pub use passwords::PasswordVerifier;
