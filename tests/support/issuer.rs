//! An OAuth issuer on loopback, which serves its keys and gives tokens for client credentials.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use hayase::security::ClientSecurity;
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING as ES256, EcdsaKeyPair, KeyPair};
use serde_json::{Value, json};

use super::{ANY_PORT, now_ms, security};

/// Every client's. Its id is the subject of its tokens.
pub const CLIENT_SECRET: &str = "s3cret of a client";

pub struct Issuer {
    pub url: String,
    state: Arc<Mutex<IssuerState>>,
}

struct IssuerState {
    key_id: String,
    key: EcdsaKeyPair,
    lifetime_seconds: f64,
    is_down: bool,
    key_requests: usize,
}

fn new_key() -> (String, EcdsaKeyPair) {
    let random = SystemRandom::new();
    let encoded = EcdsaKeyPair::generate_pkcs8(&ES256, &random).unwrap();
    let key = EcdsaKeyPair::from_pkcs8(&ES256, encoded.as_ref(), &random).unwrap();
    (fastrand::u64(..).to_string(), key)
}

/// Those of a token that is valid for so long.
pub fn claims(user: &str, seconds: f64) -> Value {
    json!({"iss": "us", "aud": "kafka", "sub": user, "exp": now_ms() as f64 / 1000.0 + seconds})
}

impl Issuer {
    pub fn start(lifetime_seconds: f64) -> Self {
        let (listener, (key_id, key)) = (TcpListener::bind(ANY_PORT).unwrap(), new_key());
        let issuer = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            state: Arc::new(Mutex::new(IssuerState {
                key_id,
                key,
                lifetime_seconds,
                is_down: false,
                key_requests: 0,
            })),
        };
        let state = Arc::downgrade(&issuer.state);
        std::thread::spawn(move || {
            listener
                .incoming()
                .find(|it| answer(it.as_ref().unwrap(), &state).is_none())
        });
        issuer
    }

    /// Replaces the only key.
    pub fn rotate(&self) {
        let state = &mut *self.state.lock().unwrap();
        (state.key_id, state.key) = new_key();
    }

    pub fn set_down(&self, is_down: bool) {
        self.state.lock().unwrap().is_down = is_down;
    }

    pub fn key_requests(&self) -> usize {
        self.state.lock().unwrap().key_requests
    }

    pub fn sign(&self, claims: &Value) -> String {
        self.state.lock().unwrap().sign(claims)
    }

    /// For our client.
    pub fn client_properties(&self, user: &str, secret: &str) -> String {
        format!(
            "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=OAUTHBEARER\n\
             sasl.oauthbearer.token.endpoint.url={}/token\n\
             sasl.oauthbearer.client.credentials.client.id={user}\n\
             sasl.oauthbearer.client.credentials.client.secret={secret}\n",
            self.url
        )
    }

    pub fn client(&self, user: &str) -> ClientSecurity {
        let properties = self.client_properties(user, CLIENT_SECRET);
        security(&Vec::from_iter(
            properties.lines().filter_map(|it| it.split_once('=')),
        ))
    }
}

impl Drop for Issuer {
    fn drop(&mut self) {
        _ = TcpStream::connect(&self.url["http://".len()..])
            .map(|mut it| it.write_all(b"STOP\r\n\r\n"));
    }
}

impl IssuerState {
    fn sign(&self, claims: &Value) -> String {
        let header = json!({"alg": "ES256", "kid": self.key_id});
        let signed = [&header, claims]
            .map(|it| BASE64.encode(it.to_string()))
            .join(".");
        let signature = self.key.sign(&SystemRandom::new(), signed.as_bytes());
        format!("{signed}.{}", BASE64.encode(signature.unwrap()))
    }
}

/// `None` once the issuer is gone.
fn answer(mut stream: &TcpStream, state: &Weak<Mutex<IssuerState>>) -> Option<()> {
    let mut input = BufReader::new(stream);
    let lines = input.by_ref().lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let header = |name: &str| {
        let mut fields = head.iter().filter_map(|line| line.split_once(": "));
        Some(fields.find(|(it, _)| it.eq_ignore_ascii_case(name))?.1)
    };
    let mut form = vec![0; header("content-length").map_or(0, |it| it.parse().unwrap())];
    _ = input.read_exact(&mut form);
    let login = header("authorization")
        .and_then(|it| BASE64_STANDARD.decode(it.strip_prefix("Basic ")?).ok());
    let login = String::from_utf8(login.unwrap_or_default()).unwrap();

    let state = state.upgrade()?;
    let state = &mut *state.lock().unwrap();
    let (status, body) = match (head.first().map_or("", |it| it), login.split_once(':')) {
        ("STOP", _) => return None,
        _ if state.is_down => (503, json!({})),
        ("GET /keys HTTP/1.1", _) => {
            state.key_requests += 1;
            let (x, y) = state.key.public_key().as_ref()[1..].split_at(32);
            let [x, y] = [x, y].map(|it| BASE64.encode(it));
            (
                200,
                json!({"keys": [{"kty": "EC", "crv": "P-256", "kid": state.key_id, "x": x, "y": y}]}),
            )
        }
        ("POST /token HTTP/1.1", Some((user, CLIENT_SECRET)))
            if form == b"grant_type=client_credentials" =>
        {
            (
                200,
                json!({"access_token": state.sign(&claims(user, state.lifetime_seconds))}),
            )
        }
        _ => (401, json!({"error": "invalid_client"})),
    };
    let (length, body) = (body.to_string().len(), body.to_string());
    _ = stream.write_all(
        format!("HTTP/1.1 {status} X\r\nContent-Length: {length}\r\n\r\n{body}").as_bytes(),
    );
    Some(())
}
