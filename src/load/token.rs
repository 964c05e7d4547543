//! The secret that a coordinator and its workers share. Each proves that it has it, and never sends it.

use std::path::Path;

use ring::hmac;

use super::{Error, cannot};

const VARIABLE: &str = "BENCH_TOKEN";
const MIN_BYTES: usize = 16;

#[derive(Clone)]
pub struct Token(hmac::Key);

impl Token {
    /// From `file`, or else from the environment.
    pub fn load(file: Option<&Path>) -> Result<Self, Error> {
        let bytes = match file {
            Some(path) => {
                std::fs::read(path).map_err(cannot(format!("read {}", path.display())))?
            }
            None => std::env::var_os(VARIABLE)
                .unwrap_or_default()
                .into_encoded_bytes(),
        };
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let secret = text.trim().as_bytes();
        if secret.len() < MIN_BYTES || text.contains(char::REPLACEMENT_CHARACTER) {
            return Err(Error(format!(
                "workers need a shared token of at least {MIN_BYTES} characters of text, in --token-file or {VARIABLE}"
            )));
        }
        Ok(Self::of(secret))
    }

    pub(super) fn of(secret: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret))
    }

    pub(super) fn sign(&self, message: &[u8]) -> hmac::Tag {
        hmac::sign(&self.0, message)
    }

    pub(super) fn has_signed(&self, message: &[u8], tag: &[u8]) -> bool {
        hmac::verify(&self.0, message, tag).is_ok()
    }
}
