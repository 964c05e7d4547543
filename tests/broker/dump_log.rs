//! `hayase dump-log`, on files that the broker wrote.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use hayase::protocol::ProducerId;
use hayase::protocol::batch::Compression;

use crate::support::*;

/// A stopped broker, and the folder of a partition with one batch of each codec and one more.
fn written() -> (Broker, PathBuf) {
    let mut broker = Broker::start();
    let mut client = broker.client();
    client.create_topic_with("t", 1, &[("index.interval.bytes", "1")]);
    for (codec, age_ms) in Compression::ALL.into_iter().zip((1..6).rev()) {
        client.append(
            "t",
            0,
            batch_of(codec, now_ms() - 1000 * age_ms, &[codec.name()]),
        );
    }
    let idempotent = edit_header(&batch(&[b"line\n\xff"]), |header| {
        (
            header.producer_id,
            header.producer_epoch,
            header.base_sequence,
        ) = (ProducerId(9), 0, 0);
    });
    client.append("t", 0, idempotent);
    broker.stop();
    let folder = broker.data_dir().join("t-0");
    (broker, folder)
}

fn dump(flags: &[&str], path: &Path) -> (Option<i32>, String) {
    let output = hayase()
        .arg("dump-log")
        .args(flags)
        .arg(path)
        .output()
        .unwrap();
    (
        output.status.code(),
        String::from_utf8(output.stdout).unwrap(),
    )
}

#[test]
fn it_prints_every_kind_of_file_and_survives_a_closed_pipe() {
    let (_broker, folder) = written();
    let (code, text) = dump(&[], &folder);
    assert_eq!(code, Some(0), "{text}");
    for expected in [
        r#"key: null value: "zstd""#,
        r#"value: "line\n\xff""#,
        ".log: ok, 6 batches, 6 records, next offset 6",
        ".index: ok, 5 entries",
        ".timeindex: ok, 5 entries",
        "producer: 9 epoch: 0 last sequence: 0 last offset: 5",
    ] {
        assert!(text.contains(expected), "{expected} is not in {text}");
    }
    assert!(!dump(&["--no-records"], &folder).1.contains("value:"));
    assert_eq!(dump(&["--verify"], &folder).1.lines().count(), 4);

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = hayase();
    command
        .arg("dump-log")
        .arg(&folder)
        .stdout(writer)
        .stderr(Stdio::piped());
    let output = command.output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), vec![]));
}

#[test]
fn it_finds_a_changed_or_missing_last_byte_in_every_kind_of_file() {
    let (_broker, folder) = written();
    for (offset, suffix) in [(0, "log"), (0, "index"), (0, "timeindex"), (6, "snapshot")] {
        let path = folder.join(format!("{offset:020}.{suffix}"));
        let whole = fs::read(&path).unwrap();
        let (last, cut) = whole.split_last().unwrap();
        for harmed in [cut.to_vec(), [cut, &[last ^ 0x40]].concat()] {
            fs::write(&path, harmed).unwrap();
            let (code, text) = dump(&["--verify"], &path);
            assert_eq!(code, Some(1), "{text}");
            assert!(
                text.starts_with(&format!("FAULT {}", path.display())),
                "{text}"
            );
        }
        fs::write(&path, whole).unwrap();
    }
    assert_eq!(
        dump(&[], &folder.join("00000000000000000077.log")).0,
        Some(1)
    );
}

#[test]
fn a_files_name_cannot_drive_the_terminal() {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join("evil\u{1b}[2J\n");
    fs::create_dir(&folder).unwrap();
    let (_, without_files) = dump(&[], &folder);
    fs::write(folder.join("00000000000000000000.log"), b"").unwrap();
    for output in [without_files, dump(&[], &folder).1] {
        assert!(output.contains(r"evil\u{1b}[2J\n"), "{output:?}");
        assert!(!output.contains('\u{1b}'), "{output:?}");
    }
}
