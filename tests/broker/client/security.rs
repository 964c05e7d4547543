//! The client's logins, and `hayase user` and `hayase acl`. TLS is tried in tests/clients.

use std::time::Duration;

use hayase::client::{
    Admin, ConnectionConfig, Consumer, ConsumerConfig, ErrorKind, GroupConfig, GroupConsumer,
    NewTopic, Position, Producer, ProducerConfig, ProducerRecord,
};
use hayase::protocol::ErrorCode;
use kafka_protocol::messages::DeleteAclsResponse;
use kafka_protocol::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use serde_json::json;

use super::BRIEFLY;
use super::mock::Mock;
use super::proxy::Proxy;
use crate::support::{
    Broker, DEADLINE, ReservedPort, Shell, free_port, text, wait_for, wait_until,
};

const AUTHORIZER: &str = "org.apache.kafka.metadata.authorizer.StandardAuthorizer";

/// A broker with ACLs. Its shell is a super user's, on a plain listener.
struct Guarded {
    broker: Broker,
    shell: Shell,
    /// Leads to the SASL listener.
    proxy: Proxy,
    _sasl: ReservedPort,
}

impl Guarded {
    fn start() -> Self {
        let sasl = free_port();
        let mut broker = Broker::builder()
            .set("sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-256")
            .set("authorizer.class.name", AUTHORIZER)
            .set("super.users", "User:ANONYMOUS;User:root")
            .set("offsets.topic.num.partitions", 1)
            .set("group.initial.rebalance.delay.ms", 0)
            .build();
        let (plain, other) = (broker.address(), sasl.address());
        let listeners = format!("PLAINTEXT://{plain},SASL_PLAINTEXT://{other}");
        broker.set("listeners", listeners);
        let proxy = Proxy::start(other, false);
        let advertised = format!("PLAINTEXT://{plain},SASL_PLAINTEXT://{}", proxy.address);
        broker.set("advertised.listeners", advertised);
        broker.start_again();
        Self {
            shell: Shell(plain.to_string()),
            broker,
            proxy,
            _sasl: sasl,
        }
    }

    fn login(&self, user: &str, password: &str, mechanism: &str) -> ConnectionConfig {
        let properties = [
            ("security.protocol", "SASL_PLAINTEXT"),
            ("sasl.mechanism", mechanism),
            ("sasl.username", user),
            ("sasl.password", password),
            // Whatever was retried would outlast the test.
            ("request.timeout.ms", "3600000"),
        ];
        let config = ConnectionConfig::new(self.proxy.address.to_string());
        config.with_properties(properties).unwrap()
    }

    fn admits(&self, user: &str, password: &str) -> bool {
        let outcome = Admin::connect(self.login(user, password, "SCRAM-SHA-256"));
        (outcome.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Authentication))).is_ok()
    }
}

/// The exit code, standard output and standard error.
fn outputs(shell: &Shell, line: &str) -> (Option<i32>, String, String) {
    let output = shell.command(line).output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.code(), out, errors)
}

#[test]
fn a_password_keeps_its_spaces_and_a_new_one_replaces_it_for_every_mechanism() {
    let guarded = Guarded::start();
    let file = tempfile::NamedTempFile::new().unwrap();
    guarded.shell.run("user create alice", b" old \n", 0);
    assert!(guarded.admits("alice", " old ") && !guarded.admits("alice", "old"));

    std::fs::write(&file, "new").unwrap();
    let line = format!(
        "user set-password alice --password-file {}",
        file.path().display()
    );
    guarded
        .shell
        .ok(&format!("{line} --mechanism SCRAM-SHA-512"));
    assert!(guarded.admits("alice", "new") && !guarded.admits("alice", " old "));

    guarded
        .shell
        .run("user create bob --mechanism SCRAM-SHA-512", b"old", 0);
    assert_eq!(
        guarded
            .shell
            .run("user set-password bob --mechanism SCRAM-SHA-256", b"new", 0),
        "Set the password of user bob, for SCRAM-SHA-256 and SCRAM-SHA-512.\n"
    );
}

#[test]
fn a_client_logs_in_from_a_file() {
    let guarded = Guarded::start();
    guarded.shell.run("user create alice", b" hers ", 0);
    let file = tempfile::NamedTempFile::new().unwrap();
    let lines = format!(
        "bootstrap.servers={}\nsecurity.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\n\
         sasl.username=alice\nsasl.password=\\ hers \n",
        guarded.proxy.address
    );
    std::fs::write(&file, lines).unwrap();
    let path = file.path().to_owned();
    let read = || ConnectionConfig::new("").with_properties_file(&path);
    Admin::connect(read().unwrap()).unwrap();

    drop(file);
    let error = read().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(
        error.to_string().contains(path.to_str().unwrap()),
        "{error}"
    );
}

#[test]
fn a_user_from_creation_to_deletion() {
    let guarded = Guarded::start();
    let shell = &guarded.shell;
    shell.fails("user create alice", 1, "it is empty");
    shell.fails("user create alice --password x", 2, "--password-file");
    shell.fails("user set-password alice", 1, "no such user");
    assert_eq!(
        shell.run("user create alice --iterations 5000", b"first one\r\n", 0),
        "Created user alice, for SCRAM-SHA-256 and SCRAM-SHA-512.\n"
    );
    shell.fails("user create alice", 1, "exists already");
    assert!(guarded.admits("alice", "first one"));

    shell.run("user set-password alice", b"second", 0);
    assert!(guarded.admits("alice", "second") && !guarded.admits("alice", "first one"));
    shell.run("user create b\u{1b}[2J --mechanism scram-sha-512", b"x", 0);
    let credential = |name, iterations| json!({ "mechanism": name, "iterations": iterations });
    let both = ["SCRAM-SHA-256", "SCRAM-SHA-512"].map(|name| credential(name, 5000));
    assert_eq!(
        shell.json("user list"),
        json!([
            { "name": "alice", "credentials": both },
            { "name": "b\u{1b}[2J", "credentials": [credential("SCRAM-SHA-512", 4096)] },
        ])
    );

    shell.fails("user delete nobody alice", 1, "user nobody");
    assert!(!guarded.admits("alice", "second"));
    assert_eq!(
        shell.ok("user list"),
        "USER        MECHANISM      ITERATIONS\nb\\u{1b}[2J  SCRAM-SHA-512  4096\n"
    );
    let error = Admin::connect(guarded.login("b", "x", "SCRAM-SHA-512")).unwrap_err();
    assert!(
        error.to_string().contains("PLAIN, SCRAM-SHA-256"),
        "{error}"
    );
}

#[test]
fn acls_are_added_listed_and_removed() {
    let Guarded { shell, .. } = &Guarded::start();
    let count = |line: &str| shell.json(line).as_array().unwrap().len();
    assert_eq!(count("acl add --allow alice --producer --topic orders"), 3);
    assert_eq!(count("acl add --allow bob --consumer -t * -g billing"), 3);
    let denial = "--deny User:bob -o Describe_Configs -t ord --prefixed --host 10.0.0.1";
    assert_eq!(
        shell.json(&format!("acl add {denial}")),
        json!([{
            "resource": "topic", "name": "ord", "pattern": "prefixed", "permission": "deny",
            "principal": "User:bob", "host": "10.0.0.1", "operation": "describe-configs",
        }])
    );
    assert_eq!(count("acl list"), 7);
    assert_eq!(count("acl list -t orders -t order"), 6);
    assert_eq!(count("acl list -t prices -g billing --principal bob"), 3);

    for (line, why) in [
        ("--topic t", "--allow"),
        ("--allow a --topic t", "name what may be done to the topic"),
        ("--allow a --producer -t t -g g", "done to the group"),
        ("--allow a -o read", "name a --topic"),
        ("--allow a --consumer -t t", "--group"),
        ("--allow a -o write -g g", "write does not apply to a group"),
        ("--allow a -o fly -t t", "no such operation"),
        ("--allow user:a -o read -t t", "spelled User"),
        ("--allow a -o read -t t* --prefixed", "a prefix takes no *"),
        ("--deny a -o read -t secret-*", "use --prefixed"),
        ("--deny a -o read -t a,b", "repeat --topic"),
        ("--deny a -o read -t a,b --prefixed", "repeat --topic"),
        (
            "--deny a -o read -t t --host 10.0.0.1,10.0.0.2",
            "repeat --host",
        ),
        (
            "--deny a -o read -t t --host db1.example.com",
            "an IP address",
        ),
        ("--deny a -o read -t t --host 10.0.0.0/33", "an IP address"),
    ] {
        shell.fails(&format!("acl add {line}"), 2, why);
    }

    shell.fails(
        "acl remove --allow alice -o read -t orders",
        1,
        "no such ACL",
    );
    assert_eq!(count("acl remove --allow alice -o create -t orders"), 1);
    assert_eq!(count("acl remove --allow bob -t orders -g billing"), 1);
    assert_eq!(count("acl remove --allow bob --allow alice"), 4);
    assert_eq!(count(&format!("acl remove {denial}")), 1);
    assert_eq!(count("acl list"), 0);
    let unusual = "--allow a -o read -t . --prefixed --host 10.0.0.0/8 --host ::1 --host *";
    assert_eq!(count(&format!("acl add {unusual}")), 3);
}

#[test]
fn a_removal_shows_what_it_removed_through_retries_and_failures() {
    let reply = |refusal: Option<ErrorCode>, name: &str| {
        let acl = DeleteAclsMatchingAcl::default()
            .with_resource_type(2)
            .with_resource_name(text(name))
            .with_pattern_type(3)
            .with_operation(3)
            .with_permission_type(2);
        let result = DeleteAclsFilterResult::default;
        DeleteAclsResponse::default().with_filter_results(vec![
            result().with_error_code(refusal.map_or(0, |code| code.code())),
            result().with_matching_acls(vec![acl]),
        ])
    };
    let mock = Mock::start(1);
    for (last, expected) in [(None, 0), (Some(ErrorCode::InvalidRequest), 1)] {
        let passing = Some(ErrorCode::NotController);
        mock.state().acl_deletions = [reply(passing, "early"), reply(last, "late")].into();
        // What `add` refuses may have been added by another tool.
        let line = "acl remove --deny a -o read -t a,b -t c* --host db1.example.com";
        let (code, out, errors) = outputs(&Shell(mock.address()), line);
        assert_eq!(code, Some(expected), "{errors}");
        assert!(out.contains("early") && out.contains("late"), "{out}");
        assert_eq!(errors.contains("others may remain"), last.is_some());
    }
}

#[test]
fn a_groups_leader_that_can_no_longer_log_in_says_so_and_makes_way() {
    let guarded = Guarded::start();
    guarded.shell.run("user create root", b"old", 0);
    guarded.shell.ok("topic create t");
    let config = GroupConfig::new(guarded.login("root", "old", "PLAIN"), "g");
    let mut member = GroupConsumer::connect(config).unwrap();
    member.subscribe(["t"]).unwrap();
    wait_until(
        "only the coordinator's and the leader's connections",
        || {
            member.poll(BRIEFLY).unwrap();
            member.position("t", 0).is_ok() && guarded.proxy.open_connections() == 2
        },
    );

    guarded.shell.run("user set-password root", b"new", 0);
    member.subscribe(["t", "u"]).unwrap();
    let error = member.poll(DEADLINE).map(|_| ()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Authentication, "{error}");
    let mut admin = Admin::connect(guarded.shell.0.as_str()).unwrap();
    wait_until("the member to leave", || {
        !(admin.group("g")).is_ok_and(|group| !group.members.is_empty())
    });
}

#[test]
fn running_clients_report_a_changed_password_and_go_on_once_it_is_back() {
    let mut guarded = Guarded::start();
    guarded.shell.run("user create root", b"old", 0);
    let login = guarded.login("root", "old", "PLAIN");
    let mut admin = Admin::connect(login.clone()).unwrap();
    admin.create_topic(&NewTopic::new("t")).unwrap();
    let mut config = ProducerConfig::new(login.clone());
    config.delivery_timeout = Duration::from_secs(3600);
    let producer = Producer::connect(config).unwrap();
    let write = |topic| {
        producer
            .send(topic, ProducerRecord::new().value("v"))?
            .wait()
    };
    write("t").unwrap();
    let mut consumer = Consumer::connect(ConsumerConfig::new(login.clone())).unwrap();
    consumer.assign("t", 0, Position::Offset(1)).unwrap();
    let mut latecomer = Consumer::connect(ConsumerConfig::new(login.clone())).unwrap();
    let mut member = GroupConsumer::connect(GroupConfig::new(login, "g")).unwrap();

    guarded.shell.run("user set-password root", b"new", 0);
    guarded.broker.restart();
    member.subscribe(["t"]).unwrap();
    for error in [
        write("t").unwrap_err(),
        write("unseen").unwrap_err(),
        consumer.poll(DEADLINE).map(|_| ()).unwrap_err(),
        consumer.partition_count("t").unwrap_err(),
        latecomer.assign("t", 0, Position::Offset(0)).unwrap_err(),
        member.poll(DEADLINE).map(|_| ()).unwrap_err(),
        admin.topics().unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Authentication, "{error}");
        assert!(!error.outcome_unknown(), "{error}");
    }
    wait_until("idle clients to stop trying", || {
        let before = guarded.proxy.connections();
        // Longer than the pause after a refusal.
        std::thread::sleep(Duration::from_millis(1500));
        guarded.proxy.connections() == before
    });

    guarded.shell.run("user set-password root", b"old", 0);
    write("unseen").unwrap();
    latecomer.assign("t", 0, Position::Offset(0)).unwrap();
    assert!(latecomer.poll(DEADLINE).unwrap().is_some());
    assert_eq!(wait_for("a write", || write("t").ok()).offset, Some(1));
    wait_until("an answer", || admin.topics().is_ok());
    wait_until("a record", || {
        consumer.seek("t", 0, Position::Offset(1)).unwrap();
        matches!(consumer.poll(DEADLINE), Ok(Some(_)))
    });
    wait_until("a partition", || {
        member.poll(BRIEFLY).is_ok() && !member.assignment().is_empty()
    });
}
