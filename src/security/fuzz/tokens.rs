//! Fuzzes OAUTHBEARER's messages, tokens and key sets. Nobody may get in with a token that the issuer
//! has not signed, or that is not for this broker.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::{Value, json};

use crate::fuzz_input::{byte, selected};
use crate::security::oauth::jwt::{Jwt, KeySet};
use crate::security::oauth::{JWKS_URL, Validator, ValidatorSettings};
use crate::security::sasl::{EnabledMechanism, Mechanism, ServerExchange, ServerStep, StoredUsers};

const CLAIMS: &str = r#"{"iss":"us","aud":["other","kafka"],"sub":"ann","nbf":1,"exp":9e9}"#;

static KEY: LazyLock<Ed25519KeyPair> =
    LazyLock::new(|| Ed25519KeyPair::from_seed_unchecked(&[7; 32]).unwrap());

static ENABLED: LazyLock<EnabledMechanism> = LazyLock::new(|| {
    let get = |key: &str| match key {
        JWKS_URL => Some("file:/dev/null"),
        "sasl.oauthbearer.jwks.endpoint.refresh.ms" => Some("3600000"),
        "sasl.oauthbearer.expected.issuer" => Some("us"),
        "sasl.oauthbearer.expected.audience" => Some("kafka"),
        _ => None,
    };
    let settings = ValidatorSettings::read(&get, &BTreeMap::new()).unwrap();
    let mut enabled = EnabledMechanism::new(Mechanism::OAuthBearer, &BTreeMap::new());
    enabled.validator = Validator::with_keys(settings, KeySet::parse(&key_set()).unwrap()).ok();
    enabled
});

fn key_set() -> String {
    let x = BASE64.encode(KEY.public_key());
    let others = [
        json!({"kty": "RSA", "n": x, "e": "AQAB"}),
        json!({"kty": "EC", "crv": "P-256", "x": x, "y": x}),
    ];
    json!({"keys": [others[0], others[1], {"kty": "OKP", "crv": "Ed25519", "x": x}]}).to_string()
}

fn token(claims: &[u8]) -> String {
    let signed = [&br#"{"alg":"EdDSA"}"#[..], claims]
        .map(|it| BASE64.encode(it))
        .join(".");
    format!("{signed}.{}", BASE64.encode(KEY.sign(signed.as_bytes())))
}

fn message(claims: &[u8]) -> Vec<u8> {
    format!("n,,\x01auth=Bearer {}\x01more=1\x01\x01", token(claims)).into()
}

fn admitted(message: &[u8]) -> Option<String> {
    match ServerExchange::new(&ENABLED).step(message, &StoredUsers::none()) {
        Ok(ServerStep::Done { principal, .. }) => Some(principal.name().to_owned()),
        _ => None,
    }
}

/// The first byte says whether the rest is a client's message, claims to be signed, or a key set.
pub fn run(mut input: &[u8]) -> bool {
    match byte(&mut input) % 3 {
        0 => admitted(input).is_some_and(|user| {
            assert!(String::from_utf8_lossy(input).contains(&token(CLAIMS.as_bytes())));
            user == "ann"
        }),
        1 => admitted(&message(input)).is_some_and(|user| {
            let claims: Value = serde_json::from_slice(input).unwrap();
            assert!(claims["iss"] == "us" && claims["aud"].to_string().contains("\"kafka\""));
            assert!(claims["exp"].as_f64().unwrap() > 1e9);
            assert_eq!(claims["sub"].as_str().map(str::trim), Some(&*user));
            true
        }),
        _ => KeySet::parse(&String::from_utf8_lossy(input))
            .is_ok_and(|keys| keys.verifies(&Jwt::parse(&token(CLAIMS.as_bytes())).unwrap())),
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let inputs = [message(CLAIMS.as_bytes()), CLAIMS.into(), key_set().into()];
    selected(inputs.map(|input| vec![input]))
}
