//! The steps under "Repairing damage" in docs/storage.md, followed to the letter.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use hayase::protocol::ErrorCode;

use crate::support::*;

const BATCHES: usize = 8;

/// The file and position in a line such as `... FILE: at position 7: ...`.
fn place(text: &str, folder: &Path) -> Option<(PathBuf, u64)> {
    text.lines().find_map(|line| {
        let (file, rest) = line[line.find(folder.to_str()?)?..].split_once(".log")?;
        let (position, _) = rest.split_once("at position ")?.1.split_once(':')?;
        Some((format!("{file}.log").into(), position.parse().ok()?))
    })
}

fn repair(broker: &mut Broker, folder: &Path) {
    broker.stop();
    let verify = hayase().args(["dump-log", "--verify"]).arg(folder).output();
    let faults = String::from_utf8(verify.unwrap().stdout).unwrap();
    let places = [faults, broker.stderr()].map(|text| place(&text, folder));
    assert!(places[0].is_none() || places[0] == places[1], "{places:?}");
    let (file, position) = places[1].clone().expect("the broker names no damage");
    let log = File::options().write(true).open(file).unwrap();
    log.set_len(position).unwrap();
    let checkpoint = broker.data_dir().join("recovery-point-offset-checkpoint");
    let (text, line) = (
        fs::read_to_string(&checkpoint).unwrap(),
        format!("\nt 0 {BATCHES}\n"),
    );
    assert!(text.contains(&line), "{text}");
    fs::write(checkpoint, text.replace(&line, "\nt 0 0\n")).unwrap();
    broker.start_again();
}

/// Flips a bit in the byte `at` of the batch with offset `damaged`, in a log that was stopped cleanly.
fn damage_and_repair(value_bytes: usize, damaged: usize, at: usize) {
    let mut broker = Broker::start();
    let values = Vec::from_iter((0..BATCHES).map(|n| n.to_string().repeat(value_bytes)));
    let mut client = broker.client();
    client.create_topic("t", 1);
    for value in &values {
        client.append("t", 0, batch(&[value]));
    }
    broker.stop();
    let folder = broker.data_dir().join("t-0");
    let path = folder.join("00000000000000000000.log");
    let bytes = fs::read(&path).unwrap();
    let position = bytes.len() / BATCHES * damaged + at;
    let log = File::options().write(true).open(path).unwrap();
    log.write_all_at(&[bytes[position] ^ 0x40], position as u64)
        .unwrap();

    let case = format!("byte {at} of batch {damaged}, of {value_bytes} bytes");
    broker.start_again();
    let refusal = broker.client().produce("t", 0, batch(&["refused"]));
    let refusal = error_of(refusal.error_code);
    assert_eq!(refusal, Some(ErrorCode::KafkaStorageError), "{case}");
    repair(&mut broker, &folder);
    let offset = broker.client().append("t", 0, batch(&["after"]));
    assert_eq!(offset, damaged as i64, "{case}");
    broker.restart();
    let expected = [&values[..damaged], &["after".to_owned()]].concat();
    assert!(broker.client().read_values("t", 0) == expected, "{case}");
}

#[test]
fn a_repair_keeps_every_record_before_the_damage() {
    let (offset, length, magic, record) = (7, 10, 16, 70);
    for at in [offset, length, magic, record] {
        damage_and_repair(100, 0, at);
        damage_and_repair(100, 3, at);
        damage_and_repair(100, BATCHES - 1, at);
        // A start scans a large segment only from its last index entry.
        damage_and_repair(50_000, BATCHES - 1, at);
    }
}
