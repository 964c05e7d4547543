//! OAuth for the OAUTHBEARER mechanism. A broker checks JWTs against the issuer's keys, and a client gets
//! them by its credentials. Threads of their own do all the I/O, so that a login never blocks.

mod endpoint;
mod https;
pub(super) mod jwt;
mod key_source;
mod token_source;
mod validator;

pub use token_source::{TOKEN_URL, TokenSettings, TokenSource};
pub use validator::{JWKS_URL, Validation, Validator, ValidatorSettings};
