//! TLS listeners: data, client certificates, and new certificates.

use std::fs;

use kafka_protocol::messages::*;

use super::{MAP, get_in};
use crate::support::*;

/// Also gives the path of its key store.
fn start(authority: &Authority, settings: &[(&str, &str)]) -> (Broker, String) {
    let (keys, trust) = (authority.issue("node"), authority.trust_file());
    let common = [
        (MAP, "PLAINTEXT:SSL"),
        ("ssl.keystore.location", keys.as_str()),
        ("ssl.truststore.location", trust.as_str()),
    ];
    (Broker::start_with(&[&common, settings].concat()), keys)
}

#[test]
fn requests_and_ranges_of_every_size_cross_intact() {
    let authority = Authority::new();
    let (broker, _) = start(&authority, &[("message.max.bytes", "8000000")]);
    let trust = authority.trust_file();
    for (topic, version) in [("new", "TLSv1.3"), ("old", "TLSv1.2")] {
        let mut client = broker.client_as(&security(&[
            ("security.protocol", "SSL"),
            ("ssl.truststore.location", &trust),
            ("ssl.enabled.protocols", version),
        ]));
        client.create_topic(topic, 1);
        let sizes = [
            1, 16_300, 16_400, 40_000, 1, 131_072, 300_000, 5, 5_000_000, 70_000,
        ];
        let values = sizes.map(|size| {
            let mut value = vec![0; size];
            fastrand::Rng::with_seed(size as u64).fill(&mut value);
            value
        });
        // In one write, so that records of TLS straddle the requests.
        let frames = values
            .iter()
            .map(|value| client.frame(12, &produce_request(topic, 0, batch(&[value]))));
        let (ids, frames): (Vec<_>, Vec<_>) = frames.unzip();
        client.write_raw(&frames.concat()).unwrap();
        for id in ids {
            let response = client.receive::<ProduceRequest>(12, id);
            assert_eq!(response.responses[0].partition_responses[0].error_code, 0);
        }
        if version == "TLSv1.3" {
            client.tls().refresh_traffic_keys().unwrap();
        }
        let read = client.read_all(topic, 0).into_iter();
        assert!(read.map(|it| it.value.unwrap()).eq(&values), "{version}");
    }
}

#[test]
fn only_a_trusted_certificate_with_a_name_gets_in() {
    let (authority, foreign) = (Authority::new(), Authority::new());
    let rules = ("ssl.principal.mapping.rules", "RULE:CN=(a.*)/$1/");
    let (mut broker, _) = start(&authority, &[("ssl.client.auth", "required"), rules]);
    let address = broker.address();
    let with = |keys: Option<&str>| get_in(address, &authority.client(keys));
    with(Some(&authority.issue("alice"))).unwrap();
    for (keys, logged) in [
        (None, "requires a client certificate"),
        (
            Some(foreign.issue("alice")),
            "no authority (CA:TRUE) in ssl.truststore.location",
        ),
        (
            Some(authority.issue("bob")),
            "give no name for the certificate's subject",
        ),
    ] {
        with(keys.as_deref()).unwrap_err();
        broker.wait_for_log(logged);
    }

    let mut bare = broker.client();
    bare.send(0, &ApiVersionsRequest::default());
    let mut answer = Vec::new();
    std::io::Read::read_to_end(&mut bare.stream(), &mut answer).unwrap();
    assert_eq!(answer[..3], [21, 3, 3], "an alert");
    broker.wait_for_log("may not be speaking TLS");

    broker.set("ssl.client.auth", "requested");
    broker.restart();
    with(None).unwrap();
    with(Some(&foreign.issue("alice"))).unwrap_err();
}

#[test]
fn a_client_checks_the_host_name_unless_it_is_told_not_to() {
    let (authority, foreign) = (Authority::new(), Authority::new());
    let elsewhere = authority.issue_for("node", &["elsewhere.test"]);
    let (broker, _) = start(&authority, &[("ssl.keystore.location", &elsewhere)]);
    let gets_in = |trusted: &Authority, algorithm| {
        let security = security(&[
            ("security.protocol", "SSL"),
            ("ssl.truststore.location", &trusted.trust_file()),
            ("ssl.endpoint.identification.algorithm", algorithm),
        ]);
        get_in(broker.address(), &security).is_ok()
    };
    assert!(gets_in(&authority, "") && !gets_in(&authority, "https") && !gets_in(&foreign, ""));
}

#[test]
fn new_certificates_are_taken_up_and_a_half_written_one_is_not() {
    let (old, new) = (Authority::new(), Authority::new());
    let (broker, keys) = start(&old, &[("ssl.client.auth", "required")]);
    let [as_old, as_new] = [&old, &new].map(|it| it.client(Some(&it.issue("alice"))));
    let mut open = broker.client_as(&as_old);

    let renewed = fs::read(new.issue("node")).unwrap();
    fs::write(&keys, &renewed[..renewed.len() - 100]).unwrap();
    broker.wait_for_log("keeps its old certificates");
    get_in(broker.address(), &as_old).unwrap();

    fs::copy(new.trust_file(), old.trust_file()).unwrap();
    fs::write(&keys, renewed).unwrap();
    broker.wait_for_log("has reloaded its certificates");
    get_in(broker.address(), &as_new).unwrap();
    get_in(broker.address(), &as_old).unwrap_err();
    assert_eq!(open.call(12, &MetadataRequest::default()).brokers.len(), 1);
}

#[test]
fn a_directory_with_a_key_and_a_certificate_is_a_key_store_that_reloads() {
    let (old, new, secret) = (
        Authority::new(),
        Authority::new(),
        tempfile::tempdir().unwrap(),
    );
    let mount = |authority: &Authority| {
        let store = fs::read_to_string(authority.issue("node")).unwrap();
        let (key, chain) = store.split_at(store.find("-----BEGIN CERTIFICATE").unwrap());
        fs::write(secret.path().join("tls.key"), key.trim_end()).unwrap();
        fs::write(secret.path().join("tls.crt"), chain).unwrap();
    };
    mount(&old);
    let (broker, _) = start(
        &old,
        &[("ssl.keystore.location", secret.path().to_str().unwrap())],
    );
    get_in(broker.address(), &old.client(None)).unwrap();
    mount(&new);
    broker.wait_for_log("has reloaded its certificates");
    get_in(broker.address(), &new.client(None)).unwrap();
    fs::remove_file(secret.path().join("tls.crt")).unwrap();
    broker.wait_for_log("cannot read tls.crt");
}

#[test]
fn a_damaged_store_stops_the_start_before_any_data_is_written() {
    let authority = Authority::new();
    let store = authority.path("server.jks");
    fs::write(&store, b"\xfe\xed\xfe\xed\0\0\0\x02").unwrap();
    let mut broker = Broker::builder()
        .set(MAP, "PLAINTEXT:SSL")
        .set("ssl.keystore.location", &store)
        .set("ssl.keystore.password", "hunter2")
        .build();
    broker.try_start_again().unwrap_err();
    let log = broker.stderr();
    assert!(
        log.contains("cut short") && !log.contains("hunter2"),
        "{log}"
    );
    assert!(!broker.data_dir().exists());
}
