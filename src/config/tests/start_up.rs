//! Files, variables and flags.

use std::path::Path;

use crate::config::{BrokerConfig, Layers, Sources, TopicConfig, load};

/// The settings of the `server.properties` that Kafka 4 ships.
const STOCK: &str = "\
process.roles=broker,controller
node.id=1
controller.quorum.bootstrap.servers=localhost:9093
listeners=PLAINTEXT://:9092,CONTROLLER://:9093
inter.broker.listener.name=PLAINTEXT
advertised.listeners=PLAINTEXT://localhost:9092,CONTROLLER://localhost:9093
controller.listener.names=CONTROLLER
listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL
num.network.threads=3
num.io.threads=8
socket.send.buffer.bytes=102400
socket.receive.buffer.bytes=102400
socket.request.max.bytes=104857600
log.dirs=/tmp/kraft-combined-logs
num.partitions=1
num.recovery.threads.per.data.dir=2
offsets.topic.replication.factor=1
share.coordinator.state.topic.replication.factor=1
share.coordinator.state.topic.min.isr=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
log.retention.hours=168
log.segment.bytes=1073741824
log.retention.check.interval.ms=300000
";

type Pairs<'a> = &'a [(&'a str, &'a str)];

pub(super) fn read(
    file: impl AsRef<[u8]>,
    env: Pairs,
    flags: Pairs,
) -> Result<(BrokerConfig, Vec<String>), String> {
    let owned = |pairs: Pairs| {
        pairs
            .iter()
            .map(|&(k, v)| (k.to_owned(), v.to_owned()))
            .collect()
    };
    let file = Some(("f".to_owned(), file.as_ref().to_vec()));
    match load(Sources {
        file,
        env: owned(env),
        flags: owned(flags),
    }) {
        Ok((config, warnings)) => Ok((config, warnings.iter().map(ToString::to_string).collect())),
        Err(error) => Err(error.to_string()),
    }
}

fn retention_ms(config: &BrokerConfig) -> i64 {
    TopicConfig::resolve(&Layers {
        start_up: &config.start_up,
        ..Layers::NONE
    })
    .retention_ms
}

fn advertised(config: &BrokerConfig, bound: &[&str]) -> Vec<String> {
    let bound: Vec<_> = bound
        .iter()
        .map(|address| address.parse().unwrap())
        .collect();
    config
        .advertised_endpoints(&bound, || "here".into())
        .iter()
        .map(ToString::to_string)
        .collect()
}

#[test]
fn kafkas_stock_settings_start_with_one_warning() {
    let (config, warnings) = read(STOCK, &[], &[]).unwrap();
    assert_eq!(config.listeners.len(), 1);
    assert_eq!(
        advertised(&config, &["0.0.0.0:9092"]),
        ["PLAINTEXT://localhost:9092"]
    );
    let [warning] = &warnings[..] else {
        panic!("{warnings:?}")
    };
    assert!(
        warning.contains("num.io.threads") && !warning.contains("log.dirs"),
        "{warning}"
    );
}

#[test]
fn the_advertised_port_follows_a_listener_that_a_flag_moves() {
    let (config, _) = read(STOCK, &[], &[("listeners", "PLAINTEXT://127.0.0.1:0")]).unwrap();
    assert_eq!(
        advertised(&config, &["127.0.0.1:4000"]),
        ["PLAINTEXT://localhost:4000"]
    );

    let mapped = "listeners=PLAINTEXT://:9092\nadvertised.listeners=PLAINTEXT://public:443";
    let (config, _) = read(mapped, &[], &[("listeners", "PLAINTEXT://:5000")]).unwrap();
    assert_eq!(
        advertised(&config, &["0.0.0.0:5000"]),
        ["PLAINTEXT://public:443"]
    );
}

#[test]
fn a_node_meets_the_others_on_its_controller_listener_its_entry_or_a_free_port() {
    let meeting = |file: &str| {
        let (config, _) = read(file, &[], &[]).unwrap();
        let endpoints =
            config.advertised_endpoints(&["0.0.0.0:1".parse().unwrap()], || "here".into());
        let (host, port) = config.controller_address(7, &endpoints, || "here".into());
        let listener = config.controller_listener()?;
        Some(format!("{listener} as {host}:{port}"))
    };
    assert_eq!(meeting(""), None);
    assert_eq!(
        meeting(STOCK).unwrap(),
        "CONTROLLER://:9093 as localhost:9093"
    );
    let named = "listeners=PLAINTEXT://:1,C://:5\ncontroller.listener.names=c";
    for (node, more, expected) in [
        (1, "", "CONTROLLER://a:9093 as a:9093"),
        (1, named, "C://:5 as a:9093"),
        (3, "listeners=PLAINTEXT://:1", "CONTROLLER://:0 as here:7"),
        (3, named, "C://:5 as here:5"),
        (
            3,
            &format!("{named}\nadvertised.listeners=C://outside:6"),
            "C://:5 as outside:6",
        ),
    ] {
        let file = format!("node.id={node}\ncontroller.quorum.voters=1@a:9093,2@b:9093\n{more}");
        assert_eq!(meeting(&file).as_deref(), Some(expected));
    }
}

#[test]
fn every_interface_is_never_advertised() {
    let file = "listeners=A://0.0.0.0:0,b://[::]:2,C://:3,D://[::1]:4,E://0:5\n\
                listener.security.protocol.map=A:PLAINTEXT,B:plaintext,C:PLAINTEXT,D:PLAINTEXT,E:PLAINTEXT";
    let (config, _) = read(file, &[], &[]).unwrap();
    assert_eq!(
        advertised(
            &config,
            &["0.0.0.0:1", "[::]:2", "[::]:3", "[::1]:4", "0.0.0.0:5"]
        ),
        [
            "A://here:1",
            "B://here:2",
            "C://here:3",
            "D://[::1]:4",
            "E://here:5"
        ]
    );
}

#[test]
fn files_are_read_as_people_save_them() {
    let plain = "num.partitions=3\nlog.dirs=/srv/données\n";
    let utf16 = format!("\u{feff}{plain}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for file in [
        plain.into(),
        utf16,
        format!("\u{feff}{}", plain.replace('\n', "\r\n")).into(),
        plain.replace('\n', "\r").into(),
        "  num.partitions : 3  \n\n\tlog.dirs   /srv/données\t".into(),
        "# C:\\users\\\n! num.partitions=9\nnum.partitions=\\\n   3\nlog.dirs=/srv/donn\\u00e9es\\"
            .into(),
        [b"# \xe9t\xe9\n", plain.as_bytes()].concat(),
    ] {
        let (config, warnings) = read(&file, &[], &[]).unwrap();
        let read = (config.num_partitions, config.metadata_dir(), warnings.len());
        assert_eq!(
            read,
            (3, Path::new("/srv/données"), 0),
            "{}",
            file.escape_ascii()
        );
    }
}

#[test]
fn flags_beat_variables_beat_the_file() {
    let file = "num.partitions=2\nlog.retention.ms=5\nnode.id=2\nfetch.max.bytes=2000";
    let env = [
        ("HAYASE_NUM_PARTITIONS", "3"),
        ("HAYASE_NODE_ID", "3"),
        ("HAYASE_CACHE", "/x"),
        ("HAYASE_TEST_KAFKA", "y"),
        ("FETCH_MAX_BYTES", "z"),
    ];
    let flags = [("num.partitions", "4"), ("log.retention.hours", "1")];
    let (config, warnings) = read(file, &env, &flags).unwrap();
    assert_eq!(
        (
            config.num_partitions,
            config.node_id.0,
            config.fetch_max_bytes
        ),
        (4, 3, 2000)
    );
    assert_eq!(retention_ms(&config), 3_600_000);
    assert_eq!(warnings, [""; 0]);
}

#[test]
fn the_finest_unit_wins_within_one_source() {
    for (file, expected) in [
        (
            "log.retention.ms=5\nlog.retention.minutes=2\nlog.retention.hours=1",
            5,
        ),
        ("log.retention.minutes=2\nlog.retention.hours=1", 120_000),
        ("log.retention.hours=-1", -1),
        ("", 604_800_000),
    ] {
        assert_eq!(retention_ms(&read(file, &[], &[]).unwrap().0), expected);
    }
}

#[test]
fn doubtful_lines_get_a_warning() {
    for (file, expected) in [
        (
            "\nlog.roll.huors=1",
            "f line 2: log.roll.huors: no such setting; did you mean log.roll.hours?",
        ),
        ("segment.ms=1", "did you mean log.roll.ms?"),
        ("Num_Partitions=1", "did you mean num.partitions?"),
        ("num.io.thread=1", "did you mean num.io.threads?"),
        ("vendor.plugin.mode=1", "no such setting"),
        (
            "num.partitions=1\nnum.partitions=2",
            "replaces the value at f line 1",
        ),
        ("ssl.key.password=secret", "settings: ssl.key.password"),
    ] {
        let warnings = read(file, &[], &[]).unwrap().1;
        assert!(
            matches!(&warnings[..], [only] if only.ends_with(expected)),
            "{warnings:?}"
        );
    }
    let error = read("", &[], &[("num.partition", "1")]).unwrap_err();
    assert!(error.ends_with("did you mean num.partitions?"), "{error}");
}

#[test]
fn what_cannot_be_honoured_stops_the_start() {
    for (line, expected) in [
        (
            "num.partitions=three",
            "num.partitions: bad value \"three\": expected a whole number",
        ),
        ("log.segment.bytes=1000", "from 1048576"),
        ("metadata.log.dir=/a,/b", "one directory"),
        ("log.dirs=,", "a list of directories"),
        ("cordoned.log.dirs=/a", "not among log.dirs"),
        ("drained.brokers=1", "hayase cluster drain"),
        ("cordoned.log.dirs=*", "must stay open"),
        ("log.dirs=\"/a\"", "quotes"),
        ("log.dirs=/a # data", "a line of its own"),
        ("log.dirs=C:\\users", "four hex digits"),
        ("listeners=localhost:9092", "NAME://HOST:PORT"),
        ("listeners=A://:1", "add A:PLAINTEXT"),
        (
            "listeners=C://:1\ncontroller.listener.names=C",
            "no listener for clients",
        ),
        (
            "advertised.listeners=PLAINTEXT://0.0.0.0:9092",
            "cannot connect to 0.0.0.0",
        ),
        (
            "advertised.listeners=OTHER://h:9092",
            "no listener is named OTHER",
        ),
        (
            "authorizer.class.name=x.StandardAuthorizer",
            "switched on by org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        ),
        ("super.users=admin", "User:NAME;User:NAME"),
        ("super.users=User:a,User:b", "User:NAME;User:NAME"),
        ("super.users=User:a, User:b", "User:NAME;User:NAME"),
        ("super.users=User: a", "User:NAME;User:NAME"),
        ("super.users=User:", "User:NAME;User:NAME"),
        (
            "authorizer.class.nmae=x.StandardAuthorizer",
            "did you mean authorizer.class.name?",
        ),
        ("security.inter.broker.protocol=SSL", "no listener uses SSL"),
        ("controller.quorum.voters=a:9093", "ID@HOST:PORT"),
        ("controller.quorum.voters=1@a:1,1@b:1", "listed twice"),
        ("controller.quorum.voters=1@a:1,2@a:1", "two voters have"),
        ("controller.quorum.voters=1@a:0", "needs a host and a port"),
        (
            "process.roles=broker,controller\ncontroller.quorum.bootstrap.servers=a:9093,b:9093",
            "with a port",
        ),
        ("process.roles=controller", "a controller needs"),
        (
            "process.roles=broker\ncontroller.quorum.voters=1@a:1",
            "use broker,controller",
        ),
        (
            "process.roles=broker,controller\ncontroller.quorum.voters=2@a:1",
            "is not in controller.quorum.voters",
        ),
        (
            "inter.broker.listener.name=B\ncontroller.quorum.voters=1@a:1",
            "no listener for clients is named B",
        ),
        ("broker.heartbeat.interval.ms=2000", "must be below"),
        ("group.consumer.session.timeout.ms=5000", "must be below"),
        ("group.consumer.assignors=", "must name uniform or range"),
        ("broker.id=2\nnode.id=3", "must equal"),
        ("group.min.session.timeout.ms=9999999", "must not be above"),
    ] {
        let error = read(format!("# first\n{line}"), &[], &[]).unwrap_err();
        assert!(
            error.starts_with("f line 2: ") && error.contains(expected),
            "{line}: {error}"
        );
    }
    let error = read("", &[("HAYASE_IO_MODE", "fast")], &[]).unwrap_err();
    assert!(
        error.starts_with("HAYASE_IO_MODE: io.mode: bad value"),
        "{error}"
    );
}
