//! SASL logins, and what a peer can do without one.

use std::net::Shutdown;

use hayase::protocol::ErrorCode::*;
use hayase::security::sasl::ClientExchange;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialDeletion;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::*;

use super::{MAP, get_in};
use crate::access::{errors, set_password};
use crate::monitoring::Http;
use crate::support::*;

const IO_BYTES: &str = "hayase_shard_io_bytes_total";
const MECHANISMS: [&str; 3] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];

/// `stored` is in the metadata, and `given` in the settings.
fn start(settings: &[(&str, &str)]) -> Broker {
    let users = accepting(&[("given", "given-secret")]);
    let common = [
        (MAP, "PLAINTEXT:SASL_PLAINTEXT"),
        ("sasl.jaas.config", users.as_str()),
        ("bootstrap.user", "stored:stored-secret"),
    ];
    Broker::start_with(&[&common, settings].concat())
}

fn handshake(mechanism: &str) -> SaslHandshakeRequest {
    message!(SaslHandshakeRequest; mechanism: text(mechanism))
}

#[test]
fn every_mechanism_logs_in_at_every_version() {
    let broker = start(&[]);
    for mechanism in MECHANISMS {
        for user in ["stored", "given"] {
            let login = login(mechanism, user, &format!("{user}-secret"))
                .login
                .unwrap();
            for version in 0..=2 {
                let mut client = broker.client();
                assert_eq!(client.call(0, &ApiVersionsRequest::default()).error_code, 0);
                client.log_in(&login, version).unwrap();
                assert_eq!(
                    client.call(12, &MetadataRequest::default()).brokers.len(),
                    1
                );
                let again = client.call(1, &handshake(mechanism));
                assert_eq!(error_of(again.error_code), Some(IllegalSaslState));
            }

            // After version 0 of the handshake, tokens have only a length in front.
            let mut client = broker.client();
            assert_eq!(client.call(0, &handshake(mechanism)).error_code, 0);
            let (mut exchange, first) = ClientExchange::start(&login).unwrap();
            let mut next = Some(first);
            while let Some(token) = next {
                let length = (token.len() as u32).to_be_bytes();
                client.write_raw(&[&length[..], &token].concat()).unwrap();
                next = exchange.step(&client.read_frame().unwrap()).unwrap();
            }
            assert_eq!(
                client.call(12, &MetadataRequest::default()).brokers.len(),
                1
            );
        }
    }
}

#[test]
fn an_unknown_user_and_a_wrong_password_fail_alike_and_no_secret_is_shown() {
    let mut broker = start(&[("ssl.keystore.key", "key-secret")]);
    for mechanism in MECHANISMS {
        // A password that has just passed must not help a wrong one.
        get_in(
            broker.address(),
            &login(mechanism, "stored", "stored-secret"),
        )
        .unwrap();
        for user in ["stored", "given", "typed-secret"] {
            let mut client = broker.client();
            let login = login(mechanism, user, "wrong-secret").login.unwrap();
            assert_eq!(
                client.log_in(&login, 2).unwrap_err().to_string(),
                "SaslAuthenticationFailed: Authentication failed: invalid user name or password"
            );
            client.assert_closed();
        }
    }
    let this_broker = message!(DescribeConfigsResource; resource_type: 4, resource_name: text("1"),
        configuration_keys: None);
    let request = message!(DescribeConfigsRequest; resources: vec![this_broker],
        include_synonyms: true);
    let described =
        (broker.client_as(&login("PLAIN", "stored", "stored-secret"))).call(4, &request);
    let mut configs = described.results[0].configs.iter();
    let jaas = configs.find(|it| &*it.name == "sasl.jaas.config").unwrap();
    assert!(jaas.is_sensitive && jaas.value.is_none() && jaas.config_source == 4);
    assert!(!format!("{described:?}").contains("-secret"));
    broker.stop();
    let log = broker.stderr() + &broker.stdout();
    assert!(
        log.contains("PLAIN failed: invalid user") && !log.contains("-secret"),
        "{log}"
    );
}

#[test]
fn before_its_login_a_peer_gets_only_what_a_login_needs() {
    let broker = start(&[("sasl.enabled.mechanisms", "SCRAM-SHA-512,PLAIN")]);
    let mut client = broker.client();
    let refused = client.call(1, &handshake("SCRAM-SHA-256"));
    assert_eq!(error_of(refused.error_code), Some(UnsupportedSaslMechanism));
    assert_eq!(refused.mechanisms, [text("SCRAM-SHA-512"), text("PLAIN")]);
    client.assert_closed();

    for has_shaken_hands in [false, true] {
        let mut client = broker.client();
        if has_shaken_hands {
            client.call(1, &handshake("PLAIN"));
        }
        client.send(12, &MetadataRequest::default());
        client.assert_closed();
    }
    broker.wait_for_log("must log in by SASL first");

    let mut client = broker.client();
    client.write_raw(&16385_u32.to_be_bytes()).unwrap();
    client.assert_closed();
    broker.wait_for_log("sasl.server.max.receive.size is 16384");

    // A newer client starts with a version of ApiVersions that we lack.
    let mut client = broker.client();
    client
        .write_raw(b"\0\0\0\x0a\0\x12\0\x63\0\0\0\x07\xff\xff")
        .unwrap();
    let answer = client.receive::<ApiVersionsRequest>(0, 7);
    assert_eq!(error_of(answer.error_code), Some(UnsupportedVersion));

    // What is sent right behind the last token is served if the login passes, and only then.
    for (password, passes) in [("stored-secret", true), ("wrong", false)] {
        let mut client = broker.client();
        client.call(1, &handshake("PLAIN"));
        let token = format!("\0stored\0{password}").into();
        let (first, login) = client.frame(2, &message!(SaslAuthenticateRequest; auth_bytes: token));
        let (second, metadata) = client.frame(12, &MetadataRequest::default());
        client.write_raw(&[login, metadata].concat()).unwrap();
        let answer = client.try_receive::<SaslAuthenticateRequest>(2, first);
        assert_eq!(answer.is_ok_and(|it| it.error_code == 0), passes);
        assert_eq!(
            client.try_receive::<MetadataRequest>(12, second).is_ok(),
            passes
        );
    }
}

#[test]
fn deleting_a_user_closes_its_connections_and_no_others() {
    let broker = start(&[]);
    let connect =
        |mechanism, user| broker.client_as(&login(mechanism, user, &format!("{user}-secret")));
    let deletion = |user, mechanism| {
        let deletion = message!(ScramCredentialDeletion; name: text(user), mechanism: mechanism);
        message!(AlterUserScramCredentialsRequest; deletions: vec![deletion])
    };
    let mut deleter = connect("PLAIN", "stored");
    deleter.create_topic("t", 1);
    for user in ["ann", "given"] {
        assert_eq!(
            errors(&deleter.call(0, &set_password(user, "ann-secret"))),
            []
        );
    }
    let [mut ann, mut given] = ["ann", "given"].map(|user| connect("PLAIN", user));
    let mut idle = MECHANISMS.map(|mechanism| connect(mechanism, "stored"));
    let mut fetching = connect("PLAIN", "stored");
    let endless = fetch_request("t", 0, 0)
        .with_min_bytes(1)
        .with_max_wait_ms(600_000);
    fetching.send(12, &endless);

    for (user, mechanism) in [("given", 1), ("stored", 2)] {
        assert_eq!(errors(&deleter.call(0, &deletion(user, mechanism))), []);
    }
    for client in &mut idle {
        assert!(client.try_call(12, &MetadataRequest::default()).is_ok());
    }
    // A user that deletes itself gets that answer, and no other.
    assert_eq!(errors(&deleter.call(0, &deletion("stored", 1))), []);
    assert!(deleter.try_call(12, &MetadataRequest::default()).is_err());
    for client in idle.iter_mut().chain([&mut fetching]) {
        client.assert_closed();
    }
    for client in [&mut ann, &mut given] {
        assert!(client.try_call(12, &MetadataRequest::default()).is_ok());
    }
}

#[test]
fn a_peer_that_never_logs_in_is_closed() {
    let broker = start(&[("socket.connection.setup.timeout.ms", "200")]);
    broker.client().assert_closed();
    broker.wait_for_log("longer than socket.connection.setup.timeout.ms");
}

#[test]
fn a_peer_that_gives_up_or_only_asks_for_versions_is_not_kept_until_the_deadline() {
    let broker = start(&[
        ("socket.connection.setup.timeout.ms", "600000"),
        ("connection.failed.authentication.delay.ms", "600000"),
    ]);
    let mut impatient = broker.client();
    impatient.call(0, &handshake("PLAIN"));
    impatient.write_raw(b"\0\0\0\x04\0a\0b").unwrap();
    impatient.stream().shutdown(Shutdown::Write).unwrap();
    impatient.assert_closed();

    let (mut talkative, request) = (broker.client(), ApiVersionsRequest::default());
    let answered = (0..100).take_while(|_| talkative.try_call(0, &request).is_ok());
    assert_eq!(answered.count(), 9);
}

#[test]
fn a_login_without_tls_keeps_the_splice() {
    if hayase::runtime::check_host().is_err() {
        return;
    }
    let broker = start(&[("io.mode", "uring"), ("http.address", "127.0.0.1:0")]);
    let mut client = broker.client_as(&login("PLAIN", "given", "given-secret"));
    client.create_topic("t", 1);
    let batch = batch(&[vec![7; 500_000]]);
    client.append("t", 0, batch.clone());
    assert_eq!(client.fetch("t", 0, 0).records.unwrap().len(), batch.len());
    let http = Http::of(&broker);
    wait_until("the batch to be counted as spliced", || {
        let metrics = http.scrape();
        let series = |shard| format!(r#"{IO_BYTES}{{shard="{shard}",path="ring_splice"}}"#);
        let spliced = (0..).map_while(|shard| metrics.sum(&series(shard)));
        spliced.sum::<f64>() == batch.len() as f64
    });
}
