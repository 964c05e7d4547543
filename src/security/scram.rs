//! Salted credentials and the arithmetic of SCRAM (RFC 5802). Like Kafka, it takes names and
//! passwords as they are, without SASLprep.

use std::fmt;
use std::num::NonZeroU32;

use ring::{digest, hmac, pbkdf2, rand};
use subtle::ConstantTimeEq;

pub const MIN_ITERATIONS: u32 = 4096;
pub const MAX_ITERATIONS: u32 = 16384;
/// Salts and nonces look like those of Kafka's tools: this many letters and digits.
pub(super) const WORD_BYTES: usize = 25;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Mechanism {
    Sha256 = 1,
    Sha512 = 2,
}

impl Mechanism {
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sha256 => "SCRAM-SHA-256",
            Self::Sha512 => "SCRAM-SHA-512",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|it| it.name() == name)
    }

    /// The mechanism's number in Kafka's credential APIs.
    pub fn code(self) -> i8 {
        self as i8
    }

    pub fn from_code(code: i8) -> Option<Self> {
        Self::ALL.into_iter().find(|it| it.code() == code)
    }

    /// The size of a salted password, and of each key.
    pub fn key_bytes(self) -> usize {
        self.algorithm().digest_algorithm().output_len()
    }

    /// Takes milliseconds, on purpose.
    pub fn salt_password(self, password: &str, salt: &[u8], iterations: u32) -> Vec<u8> {
        let algorithm = match self {
            Self::Sha256 => pbkdf2::PBKDF2_HMAC_SHA256,
            Self::Sha512 => pbkdf2::PBKDF2_HMAC_SHA512,
        };
        let iterations = NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN);
        let (password, mut salted) = (password.as_bytes(), vec![0; self.key_bytes()]);
        pbkdf2::derive(algorithm, iterations, salt, password, &mut salted);
        salted
    }

    fn algorithm(self) -> hmac::Algorithm {
        match self {
            Self::Sha256 => hmac::HMAC_SHA256,
            Self::Sha512 => hmac::HMAC_SHA512,
        }
    }

    pub(super) fn sign(self, key: &[u8], message: &[u8]) -> Vec<u8> {
        let key = hmac::Key::new(self.algorithm(), key);
        hmac::sign(&key, message).as_ref().to_vec()
    }

    pub(super) fn hash(self, bytes: &[u8]) -> Vec<u8> {
        let algorithm = self.algorithm().digest_algorithm();
        digest::digest(algorithm, bytes).as_ref().to_vec()
    }

    pub(super) fn client_key(self, salted_password: &[u8]) -> Vec<u8> {
        self.sign(salted_password, b"Client Key")
    }
}

impl fmt::Display for Mechanism {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What a broker keeps of a password: enough to check it, and not enough to log in.
#[derive(Clone, PartialEq, Eq)]
pub struct Credential {
    pub salt: Vec<u8>,
    pub iterations: u32,
    pub stored_key: Vec<u8>,
    pub server_key: Vec<u8>,
}

impl Credential {
    pub fn from_salted_password(
        mechanism: Mechanism,
        salted_password: &[u8],
        salt: Vec<u8>,
        iterations: u32,
    ) -> Self {
        Self {
            salt,
            iterations,
            stored_key: mechanism.hash(&mechanism.client_key(salted_password)),
            server_key: mechanism.sign(salted_password, b"Server Key"),
        }
    }

    /// With a fresh salt.
    pub fn from_password(mechanism: Mechanism, password: &str, iterations: u32) -> Self {
        let salt = new_salt();
        let salted = mechanism.salt_password(password, &salt, iterations);
        Self::from_salted_password(mechanism, &salted, salt, iterations)
    }

    /// A credential that no password matches.
    pub(super) fn unusable(mechanism: Mechanism, salt: Vec<u8>, iterations: u32) -> Self {
        Self {
            salt,
            iterations,
            stored_key: vec![0; mechanism.key_bytes()],
            server_key: vec![0; mechanism.key_bytes()],
        }
    }

    pub(super) fn fits_client_key(&self, mechanism: Mechanism, client_key: &[u8]) -> bool {
        mechanism.hash(client_key).ct_eq(&self.stored_key).into()
    }

    /// Takes milliseconds, on purpose.
    pub fn fits_password(&self, mechanism: Mechanism, password: &str) -> bool {
        let salted = mechanism.salt_password(password, &self.salt, self.iterations);
        self.fits_client_key(mechanism, &mechanism.client_key(&salted))
    }

    /// XORs `bytes` with SCRAM's ClientSignature. That turns the ClientKey into the ClientProof,
    /// and back.
    pub(super) fn xor_client_signature(
        &self,
        mechanism: Mechanism,
        auth_message: &str,
        bytes: &[u8],
    ) -> Vec<u8> {
        let signature = mechanism.sign(&self.stored_key, auth_message.as_bytes());
        signature.iter().zip(bytes).map(|(a, b)| a ^ b).collect()
    }

    /// SCRAM's ServerSignature, which proves to the client that the server has this credential.
    pub(super) fn server_signature(&self, mechanism: Mechanism, auth_message: &str) -> Vec<u8> {
        mechanism.sign(&self.server_key, auth_message.as_bytes())
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credential").finish_non_exhaustive()
    }
}

pub fn new_salt() -> Vec<u8> {
    random_word().into_bytes()
}

/// About 128 random bits.
pub fn random_word() -> String {
    let random = rand::generate::<[u8; WORD_BYTES]>(&rand::SystemRandom::new());
    word(&random.expect("the kernel gives random bytes").expose())
}

fn word(bytes: &[u8]) -> String {
    let letter = |byte: &u8| char::from_digit(u32::from(byte % 36), 36);
    bytes.iter().take(WORD_BYTES).filter_map(letter).collect()
}
