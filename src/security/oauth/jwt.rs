//! JSON Web Tokens, and the sets of public keys that verify them. No I/O.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD_INDIFFERENT as BASE64;
use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey, VerificationAlgorithm};
use serde::Deserialize;
use serde_json::{Map, Value};

pub struct Jwt<'a> {
    header: Header,
    /// Not to be trusted until [`KeySet::verifies`] has passed.
    pub claims: Map<String, Value>,
    signed: &'a str,
    signature: Vec<u8>,
}

#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
    /// Extensions that a reader must understand. We know none.
    crit: Option<Value>,
}

impl<'a> Jwt<'a> {
    pub fn parse(token: &'a str) -> Option<Self> {
        let (signed, signature) = token.rsplit_once('.')?;
        let (header, claims) = signed.split_once('.')?;
        Some(Self {
            header: serde_json::from_slice(&BASE64.decode(header).ok()?).ok()?,
            claims: serde_json::from_slice(&BASE64.decode(claims).ok()?).ok()?,
            signed,
            signature: BASE64.decode(signature).ok()?,
        })
    }

    /// A claim that is a time, in seconds since 1970.
    pub fn seconds(&self, claim: &str) -> Option<f64> {
        self.claims.get(claim)?.as_f64()
    }
}

/// One key of a JWKS, with the fields of all the kinds that we know.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Jwk {
    kty: String,
    kid: Option<String>,
    alg: Option<String>,
    r#use: Option<String>,
    crv: Option<String>,
    n: Option<String>,
    e: Option<String>,
    x: Option<String>,
    y: Option<String>,
}

#[derive(Default, Deserialize)]
pub struct KeySet {
    keys: Vec<Jwk>,
}

impl KeySet {
    pub fn parse(json: &str) -> Result<Self, String> {
        let mut set: Self = serde_json::from_str(json).map_err(|it| format!("no JWKS: {it}"))?;
        set.keys.retain(|key| {
            ["RSA", "EC", "OKP"].contains(&&*key.kty) && key.r#use.as_deref() != Some("enc")
        });
        Ok(set)
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn verifies(&self, jwt: &Jwt<'_>) -> bool {
        let Header { alg, kid, crit } = &jwt.header;
        let mut fitting = self.keys.iter().filter(|key| {
            (kid.is_none() || key.kid == *kid) && key.alg.as_ref().is_none_or(|it| it == alg)
        });
        crit.is_none() && fitting.any(|key| key.verify(jwt).is_some())
    }
}

impl Jwk {
    /// The key decides which algorithms can pass, so `none` and the HMACs never do.
    fn verify(&self, jwt: &Jwt<'_>) -> Option<()> {
        let (message, signed) = (jwt.signed.as_bytes(), &jwt.signature);
        let bytes =
            |field: &Option<String>| BASE64.decode(field.as_deref().unwrap_or_default()).ok();
        let rsa = |algorithm| {
            // Some issuers keep the sign byte of Java's BigInteger.
            let (n, e) = (bytes(&self.n)?, bytes(&self.e)?);
            let (n, e) = (n.strip_prefix(&[0]).unwrap_or(&n), &e[..]);
            (RsaPublicKeyComponents { n, e }.verify(algorithm, message, signed)).ok()
        };
        let on_curve = |algorithm: &'static dyn VerificationAlgorithm, prefix: &[u8]| {
            let point = [prefix, &bytes(&self.x)?, &bytes(&self.y)?].concat();
            (UnparsedPublicKey::new(algorithm, point).verify(message, signed)).ok()
        };
        const UNCOMPRESSED: &[u8] = &[4];
        match (
            &*self.kty,
            self.crv.as_deref().unwrap_or_default(),
            &*jwt.header.alg,
        ) {
            ("RSA", _, "RS256") => rsa(&signature::RSA_PKCS1_2048_8192_SHA256),
            ("RSA", _, "RS384") => rsa(&signature::RSA_PKCS1_2048_8192_SHA384),
            ("RSA", _, "RS512") => rsa(&signature::RSA_PKCS1_2048_8192_SHA512),
            ("RSA", _, "PS256") => rsa(&signature::RSA_PSS_2048_8192_SHA256),
            ("RSA", _, "PS384") => rsa(&signature::RSA_PSS_2048_8192_SHA384),
            ("RSA", _, "PS512") => rsa(&signature::RSA_PSS_2048_8192_SHA512),
            ("EC", "P-256", "ES256") => on_curve(&signature::ECDSA_P256_SHA256_FIXED, UNCOMPRESSED),
            ("EC", "P-384", "ES384") => on_curve(&signature::ECDSA_P384_SHA384_FIXED, UNCOMPRESSED),
            ("OKP", "Ed25519", "EdDSA" | "Ed25519") => on_curve(&signature::ED25519, &[]),
            _ => None,
        }
    }
}
