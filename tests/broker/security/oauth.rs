//! OAUTHBEARER: which tokens admit whom, and for how long.

use std::time::Instant;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use kafka_protocol::messages::*;
use serde_json::{Value, json};

use super::{Files, MAP, refusal};
use crate::support::*;

const OAUTH: [(&str, &str); 5] = [
    (MAP, "PLAINTEXT:SASL_PLAINTEXT"),
    ("sasl.enabled.mechanisms", "OAUTHBEARER"),
    ("sasl.oauthbearer.expected.issuer", "us"),
    ("sasl.oauthbearer.expected.audience", "billing, kafka"),
    ("connection.failed.authentication.delay.ms", "0"),
];
const KEYS: &str = "sasl.oauthbearer.jwks.endpoint.url";

fn start(issuer: &Issuer, settings: &[(&str, &str)]) -> Broker {
    let keys = format!("{}/keys", issuer.url);
    Broker::start_with(&[&OAUTH[..], &[(KEYS, &keys)], settings].concat())
}

/// Returns the session's lifetime in milliseconds, or the broker's reason.
fn present(client: &mut Client, token: &str) -> Result<i64, String> {
    client.call(
        1,
        &message!(SaslHandshakeRequest; mechanism: text("OAUTHBEARER")),
    );
    let mut send =
        |it: String| client.call(2, &message!(SaslAuthenticateRequest; auth_bytes: it.into()));
    let mut reply = send(format!("n,,\x01auth=Bearer {token}\x01\x01"));
    if !reply.auth_bytes.is_empty() {
        reply = send("\x01".into());
    }
    match reply.error_code {
        0 => Ok(reply.session_lifetime_ms),
        _ => Err(reply.error_message.unwrap().to_string()),
    }
}

#[test]
fn only_a_signed_and_current_token_for_this_broker_admits_its_subject() {
    let (issuer, stranger) = (Issuer::start(600.0), Issuer::start(600.0));
    let authorizer = "org.apache.kafka.metadata.authorizer.StandardAuthorizer";
    let broker = start(
        &issuer,
        &[
            ("authorizer.class.name", authorizer),
            ("super.users", "User:ann"),
        ],
    );
    let with = |claim: &str, value: Value| {
        let mut claims = claims("ann", 600.0);
        claims[claim] = value;
        issuer.sign(&claims)
    };
    for (token, is_ann) in [
        (with("aud", json!(["other", "kafka"])), true),
        (with("nbf", json!(now_ms() / 1000 + 20)), true),
        (with("sub", json!("bob")), false),
    ] {
        let mut client = broker.client();
        assert!((500_000..=600_000).contains(&present(&mut client, &token).unwrap()));
        assert_eq!(
            client
                .call(1, &ListConfigResourcesRequest::default())
                .error_code
                == 0,
            is_ann
        );
    }

    let good = issuer.sign(&claims("ann", 600.0));
    let parts = Vec::from_iter(good.split('.'));
    let under = |header: Value| format!("{}.{}.", BASE64.encode(header.to_string()), parts[1]);
    let other_claims = BASE64.encode(claims("admin", 600.0).to_string());
    for (token, reason) in [
        (with("iss", json!("them")), "its issuer"),
        (with("iss", Value::Null), "its issuer"),
        (with("aud", json!("other")), "its audience"),
        (with("aud", Value::Null), "its audience"),
        (with("exp", json!(now_ms() / 1000 - 31)), "expired"),
        (with("exp", Value::Null), "no expiry"),
        (with("nbf", json!(now_ms() / 1000 + 600)), "not valid yet"),
        (with("sub", json!(" ")), "lacks the claim"),
        (under(json!({"alg": "none"})), "no key"),
        (under(json!({"alg": "HS256"})) + parts[2], "no key"),
        (good.replace(parts[1], &other_claims), "no key"),
        (stranger.sign(&claims("ann", 600.0)), "no key"),
        ("opaque".into(), "no JWT"),
    ] {
        let said = present(&mut broker.client(), &token).unwrap_err();
        assert!(said.contains(reason), "{reason}: {said}");
        assert!(!broker.stderr().contains(&token));
    }
}

#[test]
fn a_new_key_is_fetched_at_once_and_an_issuer_that_is_down_locks_nobody_out() {
    let issuer = Issuer::start(600.0);
    issuer.set_down(true);
    let broker = start(&issuer, &[]);
    broker.wait_for_log("until the JWKS can be fetched");
    issuer.set_down(false);
    let admits = |token: &str| present(&mut broker.client(), token).is_ok();
    let old = issuer.sign(&claims("ann", 600.0));
    assert!(admits(&old));

    issuer.rotate();
    let new = issuer.sign(&claims("ann", 600.0));
    assert!(admits(&new));
    issuer.set_down(true);
    assert!(!admits(&old) && admits(&new));
    assert_eq!(issuer.key_requests(), 2);
}

#[test]
fn a_session_ends_with_its_token_unless_the_same_user_presents_another() {
    let issuer = Issuer::start(600.0);
    let broker = start(&issuer, &[]);
    let [mut renewed, mut switched, mut expired] = [(); 3].map(|()| {
        let mut client = broker.client();
        present(&mut client, &issuer.sign(&claims("ann", 2.0))).unwrap();
        client
    });
    let said = present(&mut switched, &issuer.sign(&claims("bob", 600.0))).unwrap_err();
    assert!(said.contains("same user"), "{said}");
    switched.assert_closed();
    present(&mut renewed, &issuer.sign(&claims("ann", 600.0))).unwrap();
    let request = MetadataRequest::default();
    wait_until("the session to end", || {
        expired.try_call(12, &request).is_err()
    });
    renewed.call(12, &request);
}

#[test]
fn our_client_gets_tokens_by_its_credentials_and_renews_them() {
    let (issuer, files) = (Issuer::start(2.0), Files::new());
    let broker = start(&issuer, &[]);
    let shell = Shell(broker.address().to_string());
    let with = |line: &str, secret| {
        format!(
            "{line} --command-config {}",
            files.write("client", &issuer.client_properties("ann", secret))
        )
    };
    shell.fails(
        &with("topic list", "a guess"),
        1,
        "401 Unauthorized (\"invalid_client\")",
    );
    let load = "bench latency --warmup 0s --duration 5s --rate 100 --allow-missed-rate";
    shell.ok(&with(load, CLIENT_SECRET));
}

#[test]
fn nodes_replicate_beyond_the_end_of_their_first_tokens() {
    let issuer = Issuer::start(3.0);
    let [keys, tokens] = ["keys", "token"].map(|path| format!("{}/{path}", issuer.url));
    let of_nodes = [
        (KEYS, &*keys),
        ("sasl.oauthbearer.token.endpoint.url", &tokens),
        ("sasl.oauthbearer.client.credentials.client.id", "node"),
        (
            "sasl.oauthbearer.client.credentials.client.secret",
            CLIENT_SECRET,
        ),
        ("sasl.mechanism.inter.broker.protocol", "OAUTHBEARER"),
        ("super.users", "User:node"),
    ];
    let mut cluster = Cluster::start_with(3, &[&OAUTH[..], &of_nodes].concat());
    cluster.connect_as(issuer.client("ann"));
    cluster.create_topic("t", 1, &[]);
    let (before, began) = (cluster.placement("t", 0), Instant::now());
    wait_until("two lifetimes to pass", || {
        cluster.leader_client("t", 0).append("t", 0, batch(&["v"]));
        began.elapsed().as_secs() >= 6
    });
    assert_eq!(cluster.placement("t", 0), before);
    cluster.create_topic("later", 1, &[]);
}

#[test]
fn a_token_with_the_name_of_the_nodes_login_makes_no_node() {
    let issuer = Issuer::start(600.0);
    let (keys, own) = (format!("{}/keys", issuer.url), jaas("node", "its own"));
    let more = [
        (KEYS, &*keys),
        ("sasl.enabled.mechanisms", "OAUTHBEARER,SCRAM-SHA-256"),
        (
            "listener.name.plaintext.scram-sha-256.sasl.jaas.config",
            &own,
        ),
    ];
    let cluster = Cluster::start_with(1, &[&OAUTH[..], &more].concat());
    let key = "listener.name.plaintext.ssl.truststore.location";
    let may_change_stores = |user| {
        cluster
            .node(1)
            .client_as(&user)
            .try_set_config(4, "1", key, Some("/ca.pem"))
    };
    assert!(
        may_change_stores(issuer.client("node"))
            .unwrap_err()
            .contains("ClusterAuthorizationFailed")
    );
    may_change_stores(login("SCRAM-SHA-256", "node", "its own")).unwrap();
}

#[test]
fn settings_that_would_accept_others_tokens_stop_the_start() {
    let issuer = Issuer::start(600.0);
    for (missing, _) in [OAUTH[2], OAUTH[3], (KEYS, "")] {
        let builder = Broker::builder().set(KEYS, format!("{}/keys", issuer.url));
        let builder = OAUTH
            .iter()
            .fold(builder, |it, (key, value)| it.set(key, value));
        let said = refusal(builder.set(missing, ""), missing);
        assert!(said.lines().last().unwrap().contains(missing), "{said}");
    }
}
