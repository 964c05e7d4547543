//! The settings of TLS and SASL.

use super::start_up::read;
use crate::config::Sources;
use crate::config::security_keys::MAP;
use crate::security::{Listener, Principal, Protocol};

const CLUSTER: &str = "controller.quorum.voters=1@a:1";
const JAAS: &str = "ScramLoginModule required username=\"node\" password=\"hunter2\";";

#[test]
fn protection_that_would_be_missing_stops_the_start() {
    for (lines, expected) in [
        ("sasl.enabled.mechanisms=GSSAPI", "expected any of PLAIN"),
        ("sasl.enabled.mechanisms=", "needs a mechanism"),
        ("ssl.enabled.protocols=TLSv1.1", "expected any of TLSv1.2"),
        ("ssl.client.auht=required", "did you mean ssl.client.auth?"),
        ("ssl.crl.location=/x", "no such setting"),
        (
            "ssl.principal.mapping.rules=RULE:a",
            "expected a list of RULE",
        ),
        (
            "ssl.endpoint.identification.algorithm=ldaps",
            "expected https",
        ),
        (
            "principal.builder.class=com.example.Builder",
            "Java plug-in",
        ),
        (
            "listener.name.sasl_ssl.plain.sasl.server.callback.handler.class=a",
            "Java plug-in",
        ),
        (
            "listener.name.sasl_sls.ssl.client.auth=required",
            "no listener has this name",
        ),
        (
            "listener.name.sasl_ssl.plain.ssl.client.auth=required",
            "no listener has this name",
        ),
        (
            "listener.name.sasl_ssl.ssl.client.auht=required",
            "no such setting",
        ),
        (
            "listener.name.sasl_ssl.ssl.client.auth=true",
            "expected one of none",
        ),
        (
            "listener.name.sasl_ssl.plain.sasl.jaas.config=hunter2",
            "LoginModule required",
        ),
        (
            "ssl.keystore.key=-----BEGIN PRIVATE KEY-----\nhunter2",
            "has no end",
        ),
        (
            "ssl.keystore.location=-----BEGIN PRIVATE KEY-----\\nhunter2",
            "does not take PEM",
        ),
        ("security.inter.broker.protocol=SSL", "no listener uses SSL"),
        (
            &format!("listeners=SASL_SSL://:1\n{CLUSTER}"),
            "needs a username",
        ),
        (
            &format!("sasl.jaas.config=ScramLoginModule required;\n{CLUSTER}"),
            "needs a username",
        ),
    ] {
        let error = read(format!("listeners=SASL_SSL://:1\n{lines}"), &[], &[]).unwrap_err();
        let is_located = error.contains("f line 2: ") && !error.contains("hunter2");
        assert!(is_located && error.contains(expected), "{lines}: {error}");
    }
}

#[test]
fn a_flag_may_move_a_secured_listener_but_not_strip_it() {
    let with = |flag| read("listeners=SASL_SSL://:1", &[], &[("listeners", flag)]);
    with("SASL_SSL://:2").unwrap();
    let error = with("PLAINTEXT://:2").unwrap_err();
    assert!(error.contains("replace it with PLAINTEXT"), "{error}");
}

#[test]
fn settings_that_protect_nothing_get_a_warning() {
    for (file, expected) in [
        (
            "ssl.truststore.location=/x",
            "uses these settings: ssl.truststore.location",
        ),
        (
            "listeners=SASL_SSL://:1,SSL://:2\nssl.client.auth=required",
            "set listener.name.sasl_ssl.ssl.client.auth",
        ),
    ] {
        let warnings = read(file, &[], &[]).unwrap().1;
        assert!(
            matches!(&warnings[..], [only] if only.ends_with(expected)),
            "{warnings:?}"
        );
    }
}

#[test]
fn the_quorum_inherits_from_the_inter_broker_listener_and_only_those_two_accept_nodes() {
    let file = format!(
        "listeners=OPEN://:1,IN_SIDE://:2,SASL_PLAINTEXT://:3\n{CLUSTER}\n\
         listener.security.protocol.map=OPEN:PLAINTEXT,IN_SIDE:SASL_PLAINTEXT\n\
         inter.broker.listener.name=in_side\nlistener.name.in_side.sasl.enabled.mechanisms=PLAIN"
    );
    let env = [
        (
            "HAYASE_LISTENER_NAME_IN_SIDE_SASL_ENABLED_MECHANISMS",
            "SCRAM-SHA-256",
        ),
        (
            "HAYASE_LISTENER_NAME_IN_SIDE_SCRAM_SHA_256_SASL_JAAS_CONFIG",
            JAAS,
        ),
    ];
    let (config, warnings) = read(&file, &env, &[]).unwrap();
    assert_eq!(warnings, [""; 0]);
    assert!(!format!("{config:?}").contains("hunter2"));
    let listeners = config.open_listeners().unwrap();
    let offers = listeners
        .clients
        .iter()
        .map(|it| it.enabled_mechanisms.len());
    assert_eq!(offers.collect::<Vec<_>>(), [0, 1, 3]);
    let is_node = |listener: &Listener, user: &str, is_configured| {
        listener
            .identity(Principal::user(user), is_configured)
            .is_node
    };
    for inside in [&listeners.inter_broker, &listeners.quorum] {
        let login = inside.login.as_ref().unwrap();
        assert_eq!(
            (&*login.user, login.mechanism.name()),
            ("node", "SCRAM-SHA-256")
        );
        assert!(is_node(inside, "node", true));
        assert!(!is_node(inside, "node", false) && !is_node(inside, "alice", true));
    }
    assert!(!is_node(&listeners.clients[0], "ANONYMOUS", true));
    assert!(!is_node(&listeners.clients[2], "node", true));

    let file = file.replace("map=", "map=CONTROLLER:PLAINTEXT,");
    let listeners = read(file, &env, &[]).unwrap().0.open_listeners().unwrap();
    assert_eq!(listeners.quorum.settings.protocol, Protocol::Plaintext);
}

#[test]
fn a_quorum_that_would_be_a_way_around_the_acls_stops_the_start() {
    let start = |changes: &[(&str, &str)]| {
        let file = format!(
            "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer\n\
             listeners=SASL_PLAINTEXT://:1\nsasl.jaas.config={JAAS}\n{CLUSTER}\n\
             {MAP}=CONTROLLER:PLAINTEXT"
        );
        read(file, &[], changes).map(drop)
    };
    let open_inside = ("listeners", "PLAINTEXT://:2,SASL_PLAINTEXT://:1");
    let tls = (MAP, "CONTROLLER:SSL");
    for open in [
        &[][..],
        &[tls],
        &[("allow.everyone.if.no.acl.found", "true")],
        &[open_inside, (MAP, "PLAINTEXT:PLAINTEXT")],
    ] {
        let error = start(open).unwrap_err();
        let has_cure = error.contains(MAP) && error.contains("User:ANONYMOUS in super.users");
        assert!(error.starts_with("f line 1: ") && has_cure, "{error}");
    }
    let certificates = [
        tls,
        ("ssl.client.auth", "required"),
        ("ssl.truststore.location", "/x"),
    ];
    for sound in [
        &certificates[..],
        &[open_inside, (MAP, "CONTROLLER:SASL_PLAINTEXT")],
        &[("super.users", "User:ANONYMOUS")],
        &[("controller.quorum.voters", "")],
    ] {
        assert_eq!(start(sound), Ok(()), "{sound:?}");
    }
}

#[test]
fn without_acls_a_quorum_must_not_be_the_only_open_way_in_from_other_machines() {
    let start = |changes: &[(&str, &str)]| {
        let file = format!(
            "{MAP}=CONTROLLER:PLAINTEXT\nlisteners=SASL_PLAINTEXT://:1\n\
             sasl.jaas.config={JAAS}\n{CLUSTER}"
        );
        read(file, &[], changes).map(drop)
    };
    let voters = "controller.quorum.voters";
    for open in [
        &[][..],
        &[("listeners", "SASL_PLAINTEXT://:1,PLAINTEXT://127.0.0.1:2")],
        &[
            (voters, "1@localhost:3"),
            ("controller.listener.names", "CONTROLLER"),
            ("listeners", "SASL_PLAINTEXT://:1,CONTROLLER://:3"),
        ],
    ] {
        let error = start(open).unwrap_err();
        let is_clear = error.starts_with("f line 1: ") && error.contains("no authentication");
        assert!(is_clear, "{error}");
    }
    for sound in [
        (voters, "1@localhost:3"),
        (voters, "1@[::1]:3"),
        (MAP, "CONTROLLER:SASL_PLAINTEXT"),
        ("super.users", "User:ANONYMOUS"),
        ("listeners", "SASL_PLAINTEXT://:1,PLAINTEXT://:2"),
    ] {
        assert_eq!(start(&[sound]), Ok(()), "{sound:?}");
    }
}

#[test]
fn a_protocol_can_choose_the_inter_broker_listener() {
    let file = "listeners=PLAINTEXT://:1,SSL://:2\nsecurity.inter.broker.protocol=SSL";
    assert_eq!(
        read(file, &[], &[]).unwrap().0.inter_broker_listener(),
        "SSL"
    );
}

#[test]
fn a_builders_debug_output_shows_no_value() {
    let sources = Sources {
        file: Some(("f".into(), b"hunter2".into())),
        env: vec![("HAYASE_SASL_JAAS_CONFIG".into(), JAAS.into())],
        flags: vec![("sasl.jaas.config".into(), JAAS.into())],
    };
    assert_eq!(
        format!("{sources:?}"),
        r#"Sources { flags: ["sasl.jaas.config"], .. }"#
    );
}
