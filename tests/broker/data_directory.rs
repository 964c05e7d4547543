//! Directories that a broker must refuse, and leave exactly as they are.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

pub fn contents(dir: &Path) -> Vec<(PathBuf, Option<Vec<u8>>)> {
    let paths = fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut contents: Vec<_> = paths
        .map(|path| (path.clone(), fs::read(path).ok()))
        .collect();
    contents.sort();
    contents
}

#[track_caller]
fn assert_refused(dir: &Path, setting: &str, expected: &str) {
    let before = contents(dir);
    let (key, value) = setting.split_once('=').unwrap();
    let mut broker = Broker::builder()
        .cores(1)
        .data_dir(dir)
        .set(key, value)
        .build();
    let status = broker.try_start_again().expect_err("the broker started");
    let message = broker.stderr();
    assert_eq!(status.code(), Some(1), "{message}");
    assert_eq!(broker.stdout(), "");
    assert!(message.contains(expected), "{message}");
    assert!(contents(dir) == before, "the directory was changed");
}

#[test]
fn a_directory_that_is_not_this_brokers_to_use_is_refused_untouched() {
    let mut broker = Broker::start();
    let dir = broker.data_dir().to_owned();
    assert_refused(&dir, "node.id=1", "in use by another broker");
    broker.client().create_topic("words", 1);
    broker.client().append("words", 0, batch(&["kept"]));
    broker.stop();
    assert_refused(&dir, "node.id=2", "start with --set node.id=1");

    let identity = fs::read_to_string(dir.join("hayase.properties")).unwrap();
    fs::write(dir.join("hayase.properties"), "format.version=3\n").unwrap();
    assert_refused(&dir, "node.id=1", "it has format 3");
    fs::remove_file(dir.join("hayase.properties")).unwrap();
    assert_refused(&dir, "node.id=1", "no hayase.properties");
    fs::write(dir.join("hayase.properties"), identity).unwrap();

    let metadata = fs::read(dir.join("hayase.metadata")).unwrap();
    let mut damaged = metadata.clone();
    damaged[metadata
        .windows(5)
        .position(|bytes| bytes == b"words")
        .unwrap()] ^= 1;
    fs::write(dir.join("hayase.metadata"), damaged).unwrap();
    assert_refused(&dir, "node.id=1", "hayase.metadata: it is damaged at byte");
    fs::write(dir.join("hayase.metadata"), metadata).unwrap();

    broker.start_again();
    assert_eq!(broker.client().read_values("words", 0), ["kept"]);
}

#[test]
fn metadata_that_is_missing_cut_short_or_older_is_refused_untouched() {
    let mut broker = Broker::start();
    let dir = broker.data_dir().to_owned();
    let [path, identity, state] =
        ["hayase.metadata", "hayase.properties", "quorum-state"].map(|name| dir.join(name));
    let refused_without = |gone: &[&PathBuf]| {
        let kept: Vec<_> = gone.iter().map(|it| fs::read(it).unwrap()).collect();
        gone.iter().for_each(|it| fs::remove_file(it).unwrap());
        assert_refused(&dir, "node.id=1", "hayase.metadata is missing");
        (gone.iter().zip(kept)).for_each(|(it, bytes)| fs::write(it, bytes).unwrap());
    };
    let refused_with = |bytes: &[u8], expected: &str| {
        let latest = fs::read(&path).unwrap();
        fs::write(&path, bytes).unwrap();
        assert_refused(&dir, "node.id=1", expected);
        fs::write(&path, latest).unwrap();
    };
    // Without any topic, the metadata may still hold users and ACLs.
    broker.kill();
    refused_without(&[&path]);
    let first_run = fs::read(&path).unwrap();

    broker.start_again();
    let same_run = fs::read(&path).unwrap();
    broker.client().create_topic("words", 1);
    broker.client().append("words", 0, batch(&["kept"]));
    broker.kill();
    refused_without(&[&path, &identity, &state]);
    refused_with(&same_run, "older than the other files");
    let latest = fs::read(&path).unwrap();
    let used = latest.iter().rposition(|&byte| byte != 0).unwrap();
    for length in [0, 12, used / 2, used] {
        refused_with(&latest[..length], "Put the latest copy back");
    }
    let mut zeroed = latest.clone();
    zeroed[used / 2..].fill(0);
    refused_with(&zeroed, "older than the other files");

    // `quorum-state` may be torn, and a directory of an earlier release has none.
    fs::write(&state, "9999").unwrap();
    broker.start_again();
    broker.stop();
    fs::remove_file(&state).unwrap();
    refused_with(&first_run, "older than the other files");
    broker.start_again();
    assert_eq!(broker.client().read_values("words", 0), ["kept"]);
    let log = broker.stderr();
    let starts = ["founding a new cluster", "restarts with the data"];
    assert_eq!(starts.map(|it| log.matches(it).count()), [1, 3], "{log}");
}

#[test]
fn kafkas_directory_is_refused_untouched() {
    let dir = tempfile::TempDir::new().unwrap();
    fs::write(dir.path().join("meta.properties"), "version=1\nnode.id=1\n").unwrap();
    fs::create_dir(dir.path().join("words-0")).unwrap();
    assert_refused(dir.path(), "node.id=1", "written by Apache Kafka");
}
