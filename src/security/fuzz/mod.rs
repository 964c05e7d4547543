//! Fuzzes both sides of the SASL exchanges, in which nobody may get in without the password, and the
//! parsers of other credentials.

mod tokens;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::sasl::{
    ClientExchange, EnabledMechanism, JaasFile, Login, Mechanism, ServerExchange, ServerStep,
    StoredUsers,
};
use super::scram::{self, Credential, MIN_ITERATIONS};
use super::{Secret, tls};
use crate::fuzz_input::{Target, byte, piece, pieces, selected};

const PASSWORD: &str = "hunter2";
const OWN_USER: &str = "node";
/// In a forged token, this byte stands for the nonce that the server chose.
const NONCE: u8 = 0xff;

/// A byte that chooses the mechanism, one that chooses the attack, and the attack's pieces.
pub const SASL: Target = Target {
    run,
    seeds,
    max_heap_bytes: 1 << 20,
};

/// The first byte selects the parser.
pub const CREDENTIALS: Target = Target {
    run: |mut input| match byte(&mut input) % 3 {
        0 => jaas_file(input),
        1 => tokens::run(input),
        _ => tls::fuzz::run(input),
    },
    seeds: || {
        let file = "/* a */ KafkaServer { // b\r\n a.PlainLoginModule required username=\"n\" \
                    password='hunter2' user_ann=hunter2;\n OAuthBearerLoginModule optional a=\"\\t\"; };";
        selected([vec![file.into()], tokens::seeds(), tls::fuzz::seeds()])
    },
    max_heap_bytes: 1 << 20,
};

/// No error may show a password.
fn jaas_file(input: &[u8]) -> bool {
    let file = JaasFile::parse(&String::from_utf8_lossy(input));
    let read = file.and_then(|file| {
        file.module(&["KafkaServer"], Mechanism::OAuthBearer)?;
        Ok(file.module(&["KafkaServer"], Mechanism::Plain)?)
    });
    assert!(!read.as_ref().is_err_and(|error| error.contains(PASSWORD)));
    read.is_ok()
}

/// One mechanism. Every user has the one password.
struct MechanismSetup {
    enabled: EnabledMechanism,
    login: Login,
    credential: Credential,
}

static SETUPS: LazyLock<[MechanismSetup; 3]> = LazyLock::new(|| {
    let [sha256, sha512] = scram::Mechanism::ALL;
    let setup = |mechanism, hash, iterations| MechanismSetup {
        enabled: EnabledMechanism::new(
            mechanism,
            &BTreeMap::from([(OWN_USER.into(), Secret::new(PASSWORD))]),
        ),
        login: Login::new(mechanism, "", Secret::new(PASSWORD)),
        credential: Credential::from_password(hash, PASSWORD, iterations),
    };
    [
        setup(Mechanism::Plain, sha256, 1),
        setup(Mechanism::Scram(sha256), sha256, MIN_ITERATIONS),
        setup(Mechanism::Scram(sha512), sha512, MIN_ITERATIONS),
    ]
});

fn run(mut input: &[u8]) -> bool {
    let setup = &SETUPS[usize::from(byte(&mut input)) % SETUPS.len()];
    let credentials = scram::Mechanism::ALL
        .map(|it| (it, setup.credential.clone()))
        .into();
    let stored = StoredUsers {
        find: &|user| (user != "unknown").then_some(&credentials),
        decoys: StoredUsers::none().decoys,
        decoy_secret: Some("secret"),
    };
    match byte(&mut input) {
        1 if setup.enabled.mechanism != Mechanism::Plain => {
            man_in_the_middle(setup, &stored, input)
        }
        _ => forged_client(setup, &stored, input),
    }
}

/// Sends the server forged tokens.
fn forged_client(setup: &MechanismSetup, stored: &StoredUsers<'_>, mut input: &[u8]) -> bool {
    let (mut server, mut nonce) = (ServerExchange::new(&setup.enabled), Vec::new());
    let mut made_progress = false;
    while !input.is_empty() {
        let parts: Vec<_> = piece(&mut input).split(|&byte| byte == NONCE).collect();
        let token = parts.join(&nonce[..]);
        let principal = match server.step(&token, stored) {
            Ok(ServerStep::Challenge(challenge)) => {
                let first = challenge.split(|&byte| byte == b',').next().unwrap();
                (nonce, made_progress) = (first.strip_prefix(b"r=").unwrap().to_vec(), true);
                continue;
            }
            Ok(ServerStep::Done { principal, .. }) => principal,
            // The others have a decoy, whose check is slow.
            Ok(ServerStep::Check(check))
                if ![OWN_USER, "unknown"].contains(&check.principal.name()) && check.passes() =>
            {
                check.principal
            }
            Ok(ServerStep::Check(_) | ServerStep::Retry(_)) | Err(_) => continue,
        };
        assert_eq!(setup.enabled.mechanism, Mechanism::Plain);
        let name = principal.name();
        let honest = ["", name].map(|acting_as| format!("{acting_as}\0{name}\0{PASSWORD}"));
        assert!(honest.iter().any(|honest| honest.as_bytes() == token));
        made_progress = true;
    }
    made_progress
}

/// Sits between a real client and the server, and changes one of their four messages.
fn man_in_the_middle(setup: &MechanismSetup, stored: &StoredUsers<'_>, mut input: &[u8]) -> bool {
    let mut login = setup.login.clone();
    login.user = String::from_utf8_lossy(piece(&mut input)).into_owned();
    let (altered, at, cut) = (byte(&mut input), byte(&mut input), byte(&mut input));
    let (mut client, mut message) = ClientExchange::start(&login).unwrap();
    let mut server = ServerExchange::new(&setup.enabled);
    let mut is_changed = false;
    for number in 0..4 {
        let sent = message.clone();
        if number == altered {
            let at = usize::from(at).min(sent.len());
            let end = sent.len().min(at + usize::from(cut));
            message.splice(at..end, input.iter().copied());
            is_changed = message != sent;
        }
        let answer = match number % 2 {
            0 => server.step(&message, stored).map(|step| match step {
                ServerStep::Challenge(challenge) => Some(challenge),
                ServerStep::Done {
                    reply, principal, ..
                } => {
                    assert!(!is_changed && principal.name() == login.user);
                    Some(reply)
                }
                ServerStep::Check(_) | ServerStep::Retry(_) => panic!("SCRAM sends no password"),
            }),
            _ => client.step(&message),
        };
        match answer {
            Ok(Some(next)) => message = next,
            // Extensions may follow the server's signature.
            Ok(None) => assert!(number == 3 && message.starts_with(&sent)),
            Err(error) => {
                assert!(
                    is_changed || ["", "unknown"].contains(&&*login.user),
                    "{error}"
                );
                return false;
            }
        }
    }
    true
}

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (index, setup) in (0..).zip(SETUPS.iter()) {
        for user in [OWN_USER, "a=b,c"] {
            let mut login = setup.login.clone();
            login.user = user.to_owned();
            let (_, first) = ClientExchange::start(&login).unwrap();
            let proof = "A".repeat([0, 43, 86][usize::from(index)]) + &"=".repeat(index.into());
            let last = [&b"c=biws,r=\xff,p="[..], proof.as_bytes()].concat();
            seeds.push([&[index, 0], &pieces([&first[..], &last[..]])[..]].concat());
            for altered in (0..4).filter(|_| index > 0) {
                let user = pieces([user.as_bytes()]);
                seeds.push([&[index, 1], &user[..], &[altered, 9, 0]].concat());
            }
        }
    }
    seeds
}
