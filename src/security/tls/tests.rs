//! Names, rules, stores, and sessions in memory.

use std::collections::BTreeMap;

use rcgen::{CertificateParams, DistinguishedName, DnType, DnValue, KeyPair};

use super::*;

fn certificate(subject: Vec<(DnType, DnValue)>) -> (rcgen::Certificate, KeyPair) {
    let mut params = CertificateParams::new(["here".to_owned()]).unwrap();
    params.distinguished_name = DistinguishedName::new();
    for (kind, value) in subject {
        params.distinguished_name.push(kind, value);
    }
    let key = KeyPair::generate().unwrap();
    (params.self_signed(&key).unwrap(), key)
}

fn any_certificate() -> (String, String) {
    let (certificate, key) = certificate(vec![(DnType::CommonName, "a".into())]);
    (certificate.pem(), key.serialize_pem())
}

fn both_sides(pairs: &[(&str, &str)]) -> Result<(TlsServer, Connector), SecurityError> {
    let pairs = BTreeMap::from_iter(pairs.iter().copied());
    let settings = TlsSettings::read(&|key| pairs.get(key).copied())?;
    let material = settings.open()?;
    Ok((
        material.server(ClientAuth::Required)?,
        material.connector()?,
    ))
}

#[test]
fn a_subject_is_written_as_java_writes_it() {
    let email = DnType::CustomDnType(vec![1, 2, 840, 113_549, 1, 9, 1]);
    let (named, _) = certificate(vec![
        (DnType::CountryName, "SE".into()),
        (
            DnType::LocalityName,
            DnValue::BmpString("Växjö".try_into().unwrap()),
        ),
        (DnType::OrganizationName, "  A, B=#C ".into()),
        (DnType::CommonName, "zoë".into()),
        (email, DnValue::Ia5String("a@b".try_into().unwrap())),
    ]);
    assert_eq!(
        MappingRules::default()
            .principal(named.der())
            .unwrap()
            .name(),
        r"1.2.840.113549.1.9.1=#1603614062,CN=zoë,O=\ \ A\, B\=\#C\ ,L=Växjö,C=SE"
    );
    let (nameless, _) = certificate(Vec::new());
    assert!(MappingRules::default().principal(nameless.der()).is_err());
}

#[test]
fn the_first_rule_that_matches_the_whole_subject_names_the_user() {
    let rules = r"RULE:^CN=(.*?),OU=Robots$/$1/, RULE:CN=(\w+),OU=(\w+)/$1@$2x/L ,
                  RULE:^.*[Cc][Nn]=([a-z]{1,3})\/.*$/\/$1$2\$10/U";
    let (strict, lenient) = (rules.to_owned(), format!("{rules},DEFAULT"));
    let [strict, lenient] = [strict, lenient].map(|it| MappingRules::parse(&it).unwrap());
    for (subject, expected) in [
        ("CN=Zoë,OU=Robots", "Zoë"),
        ("CN=Al,OU=Sales", "al@salesx"),
        ("O=x,cn=ab/c", "/AB$2$10"),
    ] {
        assert_eq!(strict.apply(subject).as_deref(), Some(expected));
    }
    let longer = "CN=Al,OU=Sales,O=Other";
    assert_eq!(strict.apply(longer), None);
    assert_eq!(lenient.apply(longer).as_deref(), Some(longer));
    for bad in [
        "",
        "default",
        "RULE:a/b",
        "RULE:(/b/",
        "RULE:a/b/X",
        "DEFAULT DEFAULT",
    ] {
        assert!(MappingRules::parse(bad).is_err(), "{bad}");
    }
}

#[test]
fn a_store_that_cannot_be_used_says_what_to_do() {
    let ((certificate, key), (_, other_key)) = (any_certificate(), any_certificate());
    let directory = tempfile::tempdir().unwrap();
    let paths = ["keys", "trust"].map(|name| directory.path().join(name).display().to_string());
    let refusal = |keys: &[u8], trust: &[u8], more: (&str, &str)| {
        std::fs::write(&paths[0], keys).unwrap();
        std::fs::write(&paths[1], trust).unwrap();
        let pairs = [(KEYSTORE, &*paths[0]), (TRUSTSTORE, &*paths[1]), more];
        let error = both_sides(&pairs).unwrap_err().to_string();
        assert!(
            !error.contains(&key[30..60]) && !error.contains("hunter2"),
            "{error}"
        );
        error
    };
    let (good, trusted) = (format!("{key}{certificate}"), certificate.as_bytes());
    let (jks, pkcs12) = (
        b"\xfe\xed\xfe\xed\0\0\0\x02",
        b"\x30\x82\x0a\x0b\x02\x01\x03",
    );
    let encrypted = good.replace("PRIVATE", "ENCRYPTED PRIVATE");
    let mismatched = format!("{other_key}{certificate}");
    let (good, password) = (good.as_bytes(), ("ssl.key.password", "hunter2"));
    for (error, expected) in [
        (
            refusal(jks, trusted, password),
            "password is wrong or missing",
        ),
        (refusal(pkcs12, trusted, password), "damaged"),
        (refusal(good, jks, password), "damaged"),
        (refusal(good, pkcs12, password), "damaged"),
        (
            refusal(b"\xce\xce\xce\xce", trusted, password),
            "keytool -importkeystore",
        ),
        (
            refusal(encrypted.as_bytes(), trusted, password),
            "ssl.key.password is wrong",
        ),
        (
            refusal(good, trusted, ("ssl.truststore.type", "BKS")),
            "JKS, PKCS12, PEM",
        ),
        (
            refusal(&good[..good.len() - 30], trusted, ("", "")),
            "cut short",
        ),
        (refusal(trusted, trusted, ("", "")), "one private key"),
        (
            refusal(mismatched.as_bytes(), trusted, ("", "")),
            "does not belong",
        ),
        (refusal(good, b"", ("", "")), "no certificate"),
        (
            refusal(good, trusted, ("ssl.keystore.key", &key)),
            "not both",
        ),
        (refusal(good, trusted, (KEYSTORE, &key)), "not PEM"),
        (
            refusal(good, trusted, (SUITES, "RC4")),
            "TLS_AES_128_GCM_SHA256",
        ),
    ] {
        assert!(error.contains(expected), "{error}");
    }
}

/// Feeds `bytes` to `to` in pieces, and returns the decrypted data.
fn feed(to: &mut TlsSession, bytes: &[u8], piece: usize) -> io::Result<Vec<u8>> {
    let mut data = Vec::new();
    for piece in bytes.chunks(piece) {
        let mut input = [to.held(), piece].concat();
        to.open(&mut input, &mut |opened| data.extend(opened))?;
    }
    Ok(data)
}

#[test]
fn a_peer_cannot_make_a_session_buffer_a_large_handshake_message() {
    let (certificate, key) = any_certificate();
    let (config, _) = both_sides(&[
        ("ssl.keystore.key", &key),
        ("ssl.keystore.certificate.chain", &certificate),
        ("ssl.truststore.certificates", &certificate),
    ])
    .unwrap();
    let mut server = TlsSession::server(config).unwrap();
    // A record of 12 KiB, whose first bytes can be read as the start of a hello of 60 KiB.
    let record = [&[22, 3, 3, 0x30, 0, 1, 0, 0xf0, 0][..], &[0; 0x3000 - 4]].concat();
    let accepted = (0..4).take_while(|_| feed(&mut server, &record, record.len()).is_ok());
    assert_eq!(accepted.count(), 2);
}

#[test]
fn only_a_client_without_a_cheaper_key_exchange_gets_p384() {
    use kx_group::{SECP256R1, SECP384R1, X25519};
    let (certificate, key) = any_certificate();
    let pairs = BTreeMap::from([
        ("ssl.keystore.key", &key),
        ("ssl.keystore.certificate.chain", &certificate),
        ("ssl.truststore.certificates", &certificate),
    ]);
    let get = |key: &str| pairs.get(key).map(|it| it.as_str());
    let (config, _) =
        both_sides(&Vec::from_iter(pairs.iter().map(|(k, v)| (*k, v.as_str())))).unwrap();
    for groups in [
        &[X25519, SECP384R1][..],
        &[SECP256R1, SECP384R1],
        &[SECP384R1],
    ] {
        let mut settings = TlsSettings::read(&get).unwrap();
        Arc::make_mut(&mut settings.provider).kx_groups = groups.to_vec();
        let material = settings.open().unwrap();
        let mut client = material.connector().unwrap().session("here").unwrap();
        let mut server = TlsSession::server(config.clone()).unwrap();
        client.open(&mut [], &mut |_| {}).unwrap();
        feed(&mut server, &client.take_output(), 7).unwrap();
        feed(&mut client, &server.take_output(), 7).unwrap();
        assert!(!client.is_handshaking(), "a second round trip is needed");
        let chosen = client.common().negotiated_key_exchange_group().unwrap();
        assert_eq!(chosen.name(), groups[0].name());
    }
}

#[test]
fn a_session_accepts_any_fragmentation_and_no_tampering() {
    let (certificate, key) = any_certificate();
    let message: Vec<u8> = (0..40_000_u32).map(|i| i as u8).collect();
    for (version, piece) in [("TLSv1.3", 7), ("TLSv1.2", 7), ("TLSv1.3", 20_000)] {
        // As a properties file gives them, with the lines joined.
        let (config, connector) = both_sides(&[
            ("ssl.keystore.key", &key.replace('\n', "")),
            (
                "ssl.keystore.certificate.chain",
                &certificate.replace('\n', " "),
            ),
            ("ssl.truststore.certificates", &certificate),
            (PROTOCOLS, version),
        ])
        .unwrap();
        let mut server = TlsSession::server(config).unwrap();
        let mut client = connector.session("here").unwrap();
        client.open(&mut [], &mut |_| {}).unwrap();
        for _ in 0..2 {
            feed(&mut server, &client.take_output(), piece).unwrap();
            feed(&mut client, &server.take_output(), piece).unwrap();
        }
        assert!(!client.is_handshaking() && server.peer_certificate().is_some());

        let seal = |from: &mut TlsSession| {
            let mut out = vec![0; message.len() + MAX_RECORD_BYTES];
            let length = from.seal(&message, &mut out).unwrap();
            out[..length].to_vec()
        };
        let request = seal(&mut client);
        let mut opened = feed(&mut server, &request[..30_000], piece).unwrap();
        // The server writes while it holds half a record.
        let mut response = seal(&mut server);
        opened.extend(feed(&mut server, &request[30_000..], piece).unwrap());
        assert!(opened == message && server.held().is_empty());
        response[100] ^= 1;
        assert!(feed(&mut client, &response, piece).is_err());
        assert!(client.seal(b"x", &mut [0; 100]).is_err());
    }
}
