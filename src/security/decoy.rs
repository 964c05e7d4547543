//! Decoy credentials, which keep SCRAM's challenge from showing whether a user exists.
//!
//! A challenge must show the salt and the iteration count of a real credential, and the client that
//! stored the credential chose both. So a decoy imitates the stored users: a keyed hash of the
//! unknown name picks one of their distinct profiles, and generates salts of that form. The pick is
//! by rendezvous hashing, so a change to the users moves no name unless a profile appears or
//! disappears, and then only to or from that profile.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use twox_hash::XxHash32;
use uuid::Uuid;

use super::scram::Mechanism::{self, Sha256, Sha512};
use super::scram::{Credential, MIN_ITERATIONS, WORD_BYTES};

const BASE_36: &str = "0123456789abcdefghijklmnopqrstuvwxyz";
/// A text salt is taken to be drawn from the first of these that has all of its characters.
const ALPHABETS: [&str; 7] = [
    "0123456789",
    "0123456789abcdef",
    "0123456789ABCDEF",
    BASE_36,
    "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ",
    "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ+/",
    "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-_",
];

/// What a salt reveals about how it was generated.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum SaltForm {
    /// Any bytes, as librdkafka makes them.
    Binary(usize),
    /// This many characters of one alphabet.
    Text(&'static str, usize),
    Printable(usize),
    /// This many bytes in Base64, with padding.
    Base64(usize),
    Uuid,
    /// Kafka's tools write 130 bits in base 36. With 26 digits, the first two are `10` to `1o`.
    LongBase36,
    /// Several users have exactly this salt.
    Shared(Vec<u8>),
}

impl SaltForm {
    fn of(salt: &[u8]) -> Self {
        let length = salt.len();
        let fits = |alphabet: &&str| salt.iter().all(|it| alphabet.as_bytes().contains(it));
        if let Some(alphabet) = ALPHABETS.into_iter().find(fits) {
            return match salt {
                [b'1', 0..=b'o', ..] if length == 26 && alphabet == BASE_36 => Self::LongBase36,
                _ => Self::Text(alphabet, length),
            };
        }
        match BASE64.decode(salt) {
            Ok(bytes) => Self::Base64(bytes.len()),
            _ if length == 36 && Uuid::try_parse_ascii(salt).is_ok() => Self::Uuid,
            _ if salt.iter().all(|it| matches!(it, b' '..=b'~')) => Self::Printable(length),
            _ => Self::Binary(length),
        }
    }

    fn fill(&self, mut random: impl Iterator<Item = u32>) -> Vec<u8> {
        let mut draw = |alphabet: &[u8], length: usize| -> Vec<u8> {
            let pick = |number: u32| alphabet[number as usize % alphabet.len()];
            random.by_ref().take(length).map(pick).collect()
        };
        let bytes = Vec::from_iter(0..=u8::MAX);
        match self {
            Self::Binary(length) => draw(&bytes, *length),
            Self::Text(alphabet, length) => draw(alphabet.as_bytes(), *length),
            Self::Printable(length) => draw(&Vec::from_iter(b' '..=b'~'), *length),
            Self::Base64(length) => BASE64.encode(draw(&bytes, *length)).into_bytes(),
            Self::Uuid => {
                let bytes = draw(&bytes, 16).try_into().expect("16 bytes were drawn");
                let uuid = uuid::Builder::from_random_bytes(bytes).into_uuid();
                uuid.to_string().into_bytes()
            }
            Self::LongBase36 => {
                let digits = BASE_36.as_bytes();
                [vec![b'1'], draw(&digits[..25], 1), draw(digits, 24)].concat()
            }
            Self::Shared(salt) => salt.clone(),
        }
    }
}

/// What one user's challenges show, in both mechanisms.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct CredentialProfile {
    /// The salt's form and the iteration count, in the order of [`Mechanism::ALL`].
    forms: [(SaltForm, u32); 2],
    /// Whether both mechanisms have the same salt.
    has_one_salt: bool,
}

impl CredentialProfile {
    /// The profile of users made by `hayase user` and by `bootstrap.user`.
    fn usual() -> Self {
        Self {
            forms: Mechanism::ALL.map(|_| (SaltForm::Text(BASE_36, WORD_BYTES), MIN_ITERATIONS)),
            has_one_salt: false,
        }
    }

    /// The same on every node. It must not change between releases, or every decoy would.
    fn id(&self) -> u32 {
        let mut bytes = vec![u8::from(self.has_one_salt)];
        for (form, iterations) in &self.forms {
            bytes.extend(form.fill((0..).map(|step: u32| step.wrapping_mul(0x9e37_79b9))));
            bytes.extend(iterations.to_be_bytes());
        }
        XxHash32::oneshot(0, &bytes)
    }

    fn decoy(&self, mechanism: Mechanism, name_key: &[u8]) -> Credential {
        let (id, index) = (self.id(), usize::from(mechanism == Sha512));
        let (form, iterations) = &self.forms[index];
        // A name that moves to another profile gets another salt, as with a new password.
        let salt_number = u32::from(index == 1 && !self.has_one_salt);
        let random = (0..).flat_map(|block: u32| {
            let message = [id, salt_number, block].map(u32::to_be_bytes).concat();
            let bytes = Sha512.sign(name_key, &message);
            Vec::from_iter(bytes.as_chunks().0.iter().map(|it| u32::from_be_bytes(*it)))
        });
        Credential::unusable(mechanism, form.fill(random), *iterations)
    }
}

/// The credentials of one stored user.
pub type Credentials = BTreeMap<Mechanism, Credential>;

/// The distinct profiles of the stored users, each with its id.
#[derive(Debug)]
pub struct Decoys {
    profiles: Vec<(u32, CredentialProfile)>,
    shared_salts: BTreeSet<Vec<u8>>,
}

impl Decoys {
    pub fn new<'a>(users: impl Iterator<Item = &'a Credentials>) -> Self {
        let users = Vec::from_iter(users);
        let mut owners = HashMap::<&[u8], usize>::new();
        for user in &users {
            for salt in BTreeSet::from_iter(user.values().map(|it| &it.salt)) {
                *owners.entry(salt).or_default() += 1;
            }
        }
        let shared = owners.into_iter().filter(|(_, owners)| *owners > 1);
        let mut decoys = Self {
            profiles: Vec::new(),
            shared_salts: shared.map(|(salt, _)| salt.to_vec()).collect(),
        };
        let mut profiles = BTreeSet::from_iter(users.iter().filter_map(|it| decoys.profile_of(it)));
        if profiles.is_empty() {
            profiles.insert(CredentialProfile::usual());
        }
        decoys.profiles = profiles.into_iter().map(|it| (it.id(), it)).collect();
        decoys
    }

    /// For a mechanism that the user lacks, the form of the user's other credential is used.
    fn profile_of(&self, user: &Credentials) -> Option<CredentialProfile> {
        let any = user.values().next()?;
        let [first, second] = Mechanism::ALL.map(|mechanism| user.get(&mechanism).unwrap_or(any));
        let form = |it: &Credential| match self.shared_salts.contains(&it.salt) {
            true => (SaltForm::Shared(it.salt.clone()), it.iterations),
            false => (SaltForm::of(&it.salt), it.iterations),
        };
        Some(CredentialProfile {
            forms: [form(first), form(second)],
            has_one_salt: user.len() > 1 && first.salt == second.salt,
        })
    }

    /// The user's `stored` credential for `mechanism`, or else a decoy that no password matches.
    /// The decoy is computed in either case, so that timing does not reveal which.
    pub(super) fn credential(
        &self,
        secret: &[u8],
        user: &str,
        stored: Option<&Credentials>,
        mechanism: Mechanism,
    ) -> Credential {
        let name_key = Sha256.sign(secret, user.as_bytes());
        let score = |(id, _): &&(u32, CredentialProfile)| XxHash32::oneshot(*id, &name_key);
        let picked = self.profiles.iter().max_by_key(score);
        let picked = picked.expect("there is always a profile");
        let own = stored.and_then(|it| self.profile_of(it));
        let decoy = own
            .as_ref()
            .unwrap_or(&picked.1)
            .decoy(mechanism, &name_key);
        stored
            .and_then(|it| it.get(&mechanism))
            .cloned()
            .unwrap_or(decoy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decoy_has_the_form_of_the_salt_that_it_imitates() {
        for salt in [
            &b"\x00\xff binary as librdkafka's"[..],
            b"31415926535897932384",
            b"0123456789abcdef0123456789abcdef",
            b"k3z0v9m2q8w7x5y4u6t1s0r9p",
            b"1k3z0v9m2q8w7x5y4u6t1s0r9p",
            b"K3z0V9m2Q8w7X5y4U6t1S0r9P",
            b"W22ZaJ0SNY7soEsUEjb6gQ==",
            b"7c9e6679-7425-40de-944b-e07fc1f90ae7",
            b"a pinch of salt, and some pepper",
        ] {
            let real = Credential::unusable(Sha256, salt.to_vec(), 8192);
            let decoys = Decoys::new([&Credentials::from([(Sha256, real)])].into_iter());
            let decoy = decoys.credential(b"secret", "nobody", None, Sha256);
            assert_ne!(decoy.salt, salt);
            assert_eq!(SaltForm::of(&decoy.salt), SaltForm::of(salt));
            assert_eq!((decoy.salt.len(), decoy.iterations), (salt.len(), 8192));
        }
    }
}
