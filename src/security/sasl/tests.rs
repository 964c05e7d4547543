//! Both sides of each exchange, against each other and against bad tokens.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};

use super::SaslError::*;
use super::*;
use crate::security::Secret;
use crate::security::decoy;
use crate::security::scram::Credential;
use crate::security::scram::Mechanism::{Sha256, Sha512};

const ALL: [Mechanism; 3] = [
    Mechanism::Plain,
    Mechanism::Scram(Sha256),
    Mechanism::Scram(Sha512),
];
const ODD_NAME: &str = "zoë=,=2C";

static USERS: LazyLock<BTreeMap<&str, decoy::Credentials>> = LazyLock::new(|| {
    let credential = |mechanism: scram::Mechanism| {
        let salted = mechanism.salt_password("stored", b"salt", 4096);
        let credential = Credential::from_salted_password(mechanism, &salted, b"salt".into(), 4096);
        (mechanism, credential)
    };
    let both = BTreeMap::from([Sha256, Sha512].map(credential));
    let long = [credential(Sha512)].into();
    [(ODD_NAME, both.clone()), ("node", both), ("long", long)].into()
});

fn stored() -> StoredUsers<'static> {
    StoredUsers {
        find: &|user| USERS.get(user),
        ..StoredUsers::none()
    }
}

fn enabled(mechanism: Mechanism) -> EnabledMechanism {
    EnabledMechanism::new(mechanism, &[("node".into(), Secret::new("own"))].into())
}

/// The user's name, and whether it is a static user.
fn log_in(mechanism: Mechanism, user: &str, password: &str) -> Result<(String, bool), SaslError> {
    let enabled = enabled(mechanism);
    let mut server = ServerExchange::new(&enabled);
    let login = Login::new(mechanism, user, Secret::new(password));
    let (mut client, mut token) = ClientExchange::start(&login).unwrap();
    loop {
        match server.step(&token, &stored())? {
            ServerStep::Challenge(challenge) => token = client.step(&challenge)?.unwrap(),
            ServerStep::Check(check) if check.passes() => {
                return Ok((check.principal.name().into(), false));
            }
            ServerStep::Check(_) | ServerStep::Retry(_) => return Err(Credentials),
            ServerStep::Done {
                reply,
                principal,
                is_configured,
                ..
            } => {
                assert_eq!(client.step(&reply), Ok(None));
                return Ok((principal.name().into(), is_configured));
            }
        }
    }
}

fn challenge(server: &mut ServerExchange<'_>, first: &str) -> String {
    match server.step(first.as_bytes(), &stored()) {
        Ok(ServerStep::Challenge(challenge)) => String::from_utf8(challenge).unwrap(),
        _ => panic!("no challenge for {first}"),
    }
}

#[test]
fn the_client_follows_the_example_of_rfc_7677_and_checks_the_server() {
    let login = Login::new(Mechanism::Scram(Sha256), "user", Secret::new("pencil"));
    let both = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
    let start = || ClientExchange::start_with_nonce(&login, both[..20].into());
    let first = |nonce, count| format!("r={nonce},s=W22ZaJ0SNY7soEsUEjb6gQ==,i={count}");
    for (last, expected) in [
        ("v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=", Ok(None)),
        (
            "v=7rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=",
            Err(UnprovenServer),
        ),
        ("", Err(Malformed("signature"))),
    ] {
        let (mut client, token) = start();
        assert_eq!(token, b"n,,n=user,r=rOprNGfwEbeRWgbNEkqO");
        let proof = format!("c=biws,r={both},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=");
        assert_eq!(
            client.step(first(both, 4096).as_bytes()),
            Ok(Some(proof.into()))
        );
        assert_eq!(client.step(last.as_bytes()), expected);
    }
    for bad in [
        first(both, 1),
        first(both, 1 << 30),
        first("other", 4096),
        first(&both[..20], 4096),
    ] {
        assert!(start().0.step(bad.as_bytes()).is_err(), "{bad}");
    }
}

#[test]
fn only_the_right_password_of_a_known_user_passes() {
    for mechanism in ALL {
        assert_eq!(
            log_in(mechanism, ODD_NAME, "stored"),
            Ok((ODD_NAME.into(), false))
        );
        assert_eq!(log_in(mechanism, "node", "own"), Ok(("node".into(), true)));
        for (user, password) in [(ODD_NAME, "own"), ("nobody", "stored"), ("node", "stored")] {
            assert_eq!(
                log_in(mechanism, user, password),
                Err(Credentials),
                "{user}"
            );
        }
    }
    let with_one_credential = ALL.map(|mechanism| log_in(mechanism, "long", "stored").is_ok());
    assert_eq!(with_one_credential, [true, false, true]);
}

#[test]
fn a_wrong_plain_password_takes_the_same_hashing_for_every_name() {
    let enabled = enabled(Mechanism::Plain);
    for user in [ODD_NAME, "long", "node", "nobody"] {
        let token = format!("\0{user}\0wrong");
        let step = ServerExchange::new(&enabled).step(token.as_bytes(), &stored());
        let Ok(ServerStep::Check(check)) = step else {
            panic!("{user} was answered at once");
        };
        let work = check
            .credentials
            .iter()
            .map(|(mechanism, it)| (*mechanism, it.iterations));
        assert_eq!(
            Vec::from_iter(work),
            [(Sha256, 4096), (Sha512, 4096)],
            "{user}"
        );
    }
}

#[test]
fn an_unknown_user_has_a_steady_salt_of_its_own() {
    let enabled = enabled(Mechanism::Scram(Sha256));
    let salt = |user: &str| {
        let challenge = challenge(
            &mut ServerExchange::new(&enabled),
            &format!("n,,n={user},r=x"),
        );
        challenge.split_once(',').unwrap().1.to_owned()
    };
    assert_eq!(salt("a"), salt("a"));
    assert_ne!(salt("a"), salt("b"));
}

#[test]
fn the_last_nonce_may_repeat_the_clients_and_nothing_else() {
    let enabled = enabled(Mechanism::Scram(Sha256));
    for (binding, in_front, passes) in [
        ("biws", "", true),
        ("biws", "abc", true),
        ("biws", "abcabc", false),
        ("biws", "x", false),
        ("eSws", "", false),
    ] {
        let mut server = ServerExchange::new(&enabled);
        let first = "n=zoë=3D=2C=3D2C,r=abc";
        let challenge = challenge(&mut server, &format!("n,,{first}"));
        let both = &challenge[2..challenge.find(',').unwrap()];
        let last = format!("c={binding},r={in_front}{both}");
        let key = Sha256.client_key(&Sha256.salt_password("stored", b"salt", 4096));
        let auth_message = format!("{first},{challenge},{last}");
        let proof = USERS[ODD_NAME][&Sha256].xor_client_signature(Sha256, &auth_message, &key);
        let token = format!("{last},p={}", BASE64.encode(proof));
        assert_eq!(
            server.step(token.as_bytes(), &stored()).is_ok(),
            passes,
            "{last}"
        );
        assert!(server.step(token.as_bytes(), &stored()).is_err());
    }
}

#[test]
fn bad_first_tokens_are_refused() {
    let [plain, scram, _] = ALL.map(enabled);
    for (enabled, token, expected) in [
        (&plain, &b""[..], Malformed("user name and password")),
        (
            &plain,
            b"\0node\0own\0",
            Malformed("user name and password"),
        ),
        (&plain, b"\0node\0", Credentials),
        (&plain, b"admin\0node\0own", Impersonation),
        (&plain, b"\0\xff\0own", Malformed("UTF-8")),
        (&scram, b"", Malformed("header")),
        (&scram, b"p=tls-unique,,n=node,r=x", Malformed("header")),
        (&scram, b"n,a=admin,n=node,r=x", Impersonation),
        (&scram, b"n,,m=must,n=node,r=x", Malformed("user name")),
        (&scram, "n,,n=a=2é,r=x".as_bytes(), Malformed("user name")),
        (&scram, b"n,,n=node,r=", Malformed("nonce")),
    ] {
        let step = ServerExchange::new(enabled).step(token, &stored());
        assert_eq!(step.err(), Some(expected), "{}", token.escape_ascii());
    }
    let own_id = ServerExchange::new(&plain).step(b"node\0node\0own", &stored());
    assert!(matches!(own_id, Ok(ServerStep::Done { .. })));
}

#[test]
fn a_jaas_line_is_read_as_java_reads_it() {
    let line = "a.b.PlainLoginModule  REQUIRED\n username = al password=\"p\\\";\\\\ ='\" \
                user_bob='b o' \"user_c@d\"=\"e\" ; ";
    let jaas = Jaas::parse(line).unwrap();
    assert_eq!(jaas.login, Some(("al".into(), Secret::new("p\";\\ ='"))));
    let users: Vec<_> = jaas.users.iter().map(|(k, v)| (&**k, v.expose())).collect();
    assert_eq!(users, [("bob", "b o"), ("c@d", "e")]);
    for bad in [
        "",
        "ScramLoginModule required",
        "ScramLoginModule username=a password=b;",
        "ScramLoginModule required username=a;",
        "ScramLoginModule required username=a password=\"b;",
        "ScramLoginModule required username=a password=b tokenauth=true;",
        "ScramLoginModule required user_a=\"\";",
        "ScramLoginModule required user_a=\"b\n\";",
        "ScramLoginModule required; PlainLoginModule required;",
        "com.sun.security.auth.module.Krb5LoginModule required;",
    ] {
        assert!(Jaas::parse(bad).is_err(), "{bad}");
    }
}
