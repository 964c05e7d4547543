//! `serve --check`, and a refused start, report every problem at once.

use std::fs;

use super::{Files, as_saved, refusal};
use crate::support::*;

const VALID: &str = "\
# Växjö
listeners=PLAINTEXT://127.0.0.1:9092,SASL_SSL://127.0.0.1:9094
log.dirs=@/data
num.io.threads=16
metric.reporters=org.apache.kafka.common.metrics.JmxReporter
replica.selector.class=org.apache.kafka.common.replica.RackAwareReplicaSelector
unclean.leader.election.enable=true
compression.zstd.level=6
connections.max.reauth.ms=3600000
ssl.keystore.location=@/node.pem
";

const PROBLEMS: [&str; 6] = [
    "num.partitions=many",
    "create.topic.policy.class.name=com.example.Policy",
    "kafka.metrics.reporters=com.example.Reporter",
    "log.retention.hour=5",
    "ssl.truststore.location=/no/such/file",
    "bootstrap.user=admin",
];

/// The exit code, and all that is printed.
fn check(file: &str) -> (Option<i32>, String) {
    let done = hayase().args(["serve", "--check", file]).output().unwrap();
    (
        done.status.code(),
        String::from_utf8([done.stdout, done.stderr].concat()).unwrap(),
    )
}

#[test]
fn every_problem_is_listed_with_its_line_and_nothing_starts() {
    let (files, authority) = (Files::new(), Authority::new());
    for saved in as_saved(&fs::read_to_string(authority.issue("node")).unwrap()) {
        fs::write(files.write("node.pem", ""), saved).unwrap();
        let (code, said) = check(&files.write("valid", VALID));
        assert!(
            code == Some(0) && said.contains("the settings are valid"),
            "{said}"
        );
    }
    assert!(!files.0.path().join("data").exists());

    let settings = VALID.to_owned() + &PROBLEMS.join("\n");
    let path = files.write("server.properties", &settings);
    let (code, expected) = check(&path);
    let started = refusal(
        files
            .broker(&settings)
            .set("listeners", "SASL_SSL://127.0.0.1:0"),
        "problems",
    );
    let from_heading = |said: &str| {
        said.split_once("the settings have 6 problems")
            .expect(said)
            .1
            .to_owned()
    };
    for said in [&expected, &started].map(|it| from_heading(it)) {
        for (line, problem) in (11..).zip(PROBLEMS) {
            let key = problem.split('=').next().unwrap();
            assert!(
                said.lines()
                    .any(|it| it.contains(key) && it.contains(&format!("line {line}: "))),
                "{key}: {said}"
            );
        }
    }
    assert_eq!(code, Some(1));
    for saved in as_saved(&fs::read_to_string(&path).unwrap()) {
        fs::write(&path, saved).unwrap();
        assert_eq!(from_heading(&check(&path).1), from_heading(&expected));
    }
}
