//! A single broker whose only copy is damaged or gone, and `hayase repair`.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use hayase::protocol::ErrorCode;
use kafka_protocol::messages::{DeleteTopicsRequest, FindCoordinatorRequest};

use crate::crashes::UNSYNCED;
use crate::support::*;
use crate::transactions::producer::{Producer, V1, committed_in};

const BATCHES: usize = 8;

pub(crate) fn flip(path: &Path, position: usize) {
    let byte = fs::read(path).unwrap()[position];
    let file = fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(&[byte ^ 0x40], position as u64).unwrap();
}

/// The `.log` files of a folder, oldest first.
pub(crate) fn segments(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let mut logs: Vec<_> = (paths.filter(|it| it.extension() == Some("log".as_ref()))).collect();
    logs.sort();
    logs
}

/// Values of which three fill a segment of 1 MiB.
pub(crate) fn large_values(count: usize) -> Vec<String> {
    Vec::from_iter((0..count).map(|number| format!("{number:03}").repeat(100_000)))
}

fn snapshot(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(dir).unwrap().map(|it| it.unwrap().path());
    let files = paths.flat_map(|path| match path.is_dir() {
        true => snapshot(&path),
        false => BTreeMap::from([(path.clone(), fs::read(path).unwrap())]),
    });
    files.collect()
}

/// The exit code, and all that was printed.
fn run(args: &[&str]) -> (Option<i32>, String) {
    let output = hayase().args(args).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code(), text)
}

/// Shows the loss, which must change nothing, and accepts it.
pub(crate) fn repair(data_dir: &Path, more: &[&str]) -> String {
    let args = [&["repair", "--data-dir", data_dir.to_str().unwrap()], more].concat();
    let before = snapshot(data_dir);
    let (code, shown) = run(&args);
    assert_eq!(code, Some(0), "{shown}");
    assert!(
        snapshot(data_dir) == before && shown.contains("--execute"),
        "{shown}"
    );
    let (code, done) = run(&[&args[..], &["--execute"]].concat());
    assert_eq!(code, Some(0), "{done}");
    let (_, again) = run(&args);
    assert!(again.contains("no loss to accept"), "{again}");
    shown
}

fn check(broker: &Broker) -> (Option<i32>, String) {
    run(&[
        "cluster",
        "describe",
        "--check",
        "-b",
        &broker.address().to_string(),
    ])
}

fn filled(values: &[String]) -> (Broker, PathBuf) {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic_with("t", 1, &[("segment.bytes", "1048576")]);
    for value in values {
        client.append("t", 0, batch(&[value]));
    }
    let folder = broker.data_dir().join("t-0");
    (broker, folder)
}

fn commit(broker: &Broker, offset: i64) {
    let find = FindCoordinatorRequest::default().with_key(text("readers"));
    let mut client = broker.client();
    wait_until("a coordinator", || client.call(0, &find).error_code == 0);
    client.commit("readers", "t", 0, offset);
}

fn assert_offline(broker: &Broker) {
    let refusal = broker.client().produce("t", 0, batch(&["refused"]));
    assert_eq!(
        error_of(refusal.error_code),
        Some(ErrorCode::KafkaStorageError)
    );
    wait_until("the partition to have no leader", || {
        broker.client().topic_metadata("t").partitions[0]
            .leader_id
            .0
            < 0
    });
    let (code, text) = check(broker);
    assert!(
        code == Some(1) && text.contains("t-0 on broker 1"),
        "{text}"
    );
}

/// Starts the broker, and gives the offset of a new record.
fn go_on(broker: &mut Broker) -> i64 {
    broker.start_again();
    wait_until("a healthy cluster", || check(broker).0 == Some(0));
    wait_for("a write", || {
        let answer = broker.client().produce("t", 0, batch(&["after"]));
        (answer.error_code == 0).then_some(answer.base_offset)
    })
}

fn assert_holds(broker: &Broker, parts: &[&[String]]) {
    let expected = [&parts.concat()[..], &["after".to_owned()]].concat();
    assert!(broker.client().read_values("t", 0) == expected);
}

#[test]
fn a_repair_gives_up_only_the_damaged_batch_and_keeps_its_bytes() {
    let (offset, length, magic, record) = (7, 10, 16, 70);
    let values = Vec::from_iter((0..BATCHES).map(|n| n.to_string().repeat(100)));
    let cases = [
        (offset, 0),
        (length, 3),
        (magic, 7),
        (record, 0),
        (record, 3),
        (record, 7),
    ];
    for (at, victim) in cases {
        let (mut broker, folder) = filled(&values);
        broker.stop();
        let path = segments(&folder).remove(0);
        flip(
            &path,
            fs::read(&path).unwrap().len() / BATCHES * victim + at,
        );
        let damaged = fs::read(&path).unwrap();
        broker.start_again();
        assert_offline(&broker);
        broker.stop();

        let shown = repair(broker.data_dir(), &[]);
        // What the checksum does not cover can be worked out.
        let lost = usize::from(at == record);
        let line = format!("lost: 1 offset, {victim} to {victim}");
        assert_eq!(shown.contains(&line), lost == 1, "{shown}");
        assert!(snapshot(&folder).values().any(|bytes| *bytes == damaged));
        assert_eq!(go_on(&mut broker), BATCHES as i64, "{shown}");
        broker.kill_and_restart();
        assert_holds(&broker, &[&values[..victim], &values[victim + lost..]]);
    }
}

#[test]
fn a_missing_folder_stays_offline_until_it_is_back_or_its_loss_is_accepted() {
    let values = ["a", "b", "c"].map(String::from);
    let (mut broker, folder) = filled(&values);
    broker.kill();
    let aside = broker.data_dir().join("aside");
    fs::rename(&folder, &aside).unwrap();
    for _ in 0..2 {
        broker.start_again();
        assert_offline(&broker);
        broker.stop();
        assert!(!folder.exists());
    }
    fs::rename(&aside, &folder).unwrap();
    assert_eq!(go_on(&mut broker), 3);
    assert_holds(&broker, &[&values]);

    // Only the group knows how far the log had come.
    commit(&broker, 4);
    broker.stop();
    fs::remove_dir_all(&folder).unwrap();
    for entry in fs::read_dir(broker.data_dir()).unwrap().flatten() {
        if entry.file_name().to_str().unwrap().contains("-offset") {
            fs::remove_file(entry.path()).unwrap();
        }
    }
    broker.start_again();
    assert_offline(&broker);
    broker.kill_and_restart();
    assert_offline(&broker);
    broker.stop();
    assert!(repair(broker.data_dir(), &[]).contains("lost: 4 offsets, 0 to 3"));
    assert_eq!(go_on(&mut broker), 4);
    assert_holds(&broker, &[]);
}

#[test]
fn what_was_acknowledged_just_before_a_crash_never_passes_for_a_torn_write() {
    // Too large for the journal, whose replay would undo the faults.
    let values = Vec::from_iter((0..BATCHES).map(|n| format!("{n}{}", "\0".repeat(270_000))));
    let cut_at = |path: &Path, size: usize| {
        let file = fs::File::options().write(true).open(path).unwrap();
        file.set_len(size as u64).unwrap();
    };
    // Each with the size of a batch, and the offsets that it loses.
    type Fault<'a> = &'a dyn Fn(&Path, usize);
    let faults: [(Fault<'_>, _); 5] = [
        (&|path, size| flip(path, 2 * size + 70), 2..3),
        (&|path, size| flip(path, 7 * size + 70), 7..8),
        (&|path, size| flip(path, 2 * size + 14), 0..0),
        (&|path, size| flip(path, 7 * size + 14), 0..0),
        (&|path, size| cut_at(path, 4 * size), 4..8),
    ];
    for (fault, lost) in faults {
        let (mut broker, folder) = filled(&[]);
        let mut client = broker.client();
        client.set_topic_config("t", "segment.bytes", None);
        (values.iter()).for_each(|value| _ = client.append("t", 0, batch(&[value])));
        broker.kill();
        let path = segments(&folder).remove(0);
        fault(&path, fs::read(&path).unwrap().len() / BATCHES);
        broker.start_again();
        assert_offline(&broker);
        broker.stop();
        repair(broker.data_dir(), &[]);
        assert_eq!(go_on(&mut broker), BATCHES as i64);
        broker.kill_and_restart();
        assert_holds(&broker, &[&values[..lost.start], &values[lost.end..]]);
    }
}

#[test]
fn a_folder_that_never_had_a_record_is_made_anew() {
    // So is one that a crash or a stop has kept from being made.
    let (mut broker, folder) = filled(&[]);
    broker.stop();
    fs::remove_dir_all(folder).unwrap();
    assert_eq!(go_on(&mut broker), 0);
}

#[test]
fn a_flipped_bit_in_the_topic_id_costs_no_record() {
    let values = ["a", "b"].map(String::from);
    let (mut broker, folder) = filled(&values);
    broker.stop();
    let path = folder.join("partition.metadata");
    let mut text = fs::read(&path).unwrap();
    text[30] = if text[30] == b'B' { b'C' } else { b'B' };
    fs::write(path, text).unwrap();
    broker.start_again();
    assert_offline(&broker);
    broker.stop();
    assert!(repair(broker.data_dir(), &[]).contains("no record is known to be lost"));
    assert_eq!(go_on(&mut broker), 2);
    assert_holds(&broker, &[&values]);
}

#[test]
fn a_deleted_topic_leaves_nothing_that_would_make_its_successor_look_lost() {
    let (mut broker, _) = filled(&["a".to_owned()]);
    broker.restart();
    let request = DeleteTopicsRequest::default().with_topic_names(vec![topic_name("t")]);
    assert_eq!(broker.client().call(4, &request).responses[0].error_code, 0);
    broker.kill();
    let path = broker.data_dir().join("recovery-point-offset-checkpoint");
    assert_eq!(fs::read_to_string(path).unwrap(), "0\n0\n");
}

#[test]
fn a_transaction_in_doubt_is_named_and_can_be_committed() {
    let (mut broker, folder) = filled(&[]);
    let mut client = broker.client();
    // The marker is still fsynced, but not in the journal, whose replay would bring it back.
    client.set_topic_config("t", UNSYNCED.0, Some(UNSYNCED.1));
    let mut producer = Producer::start(&mut client, "p", V1, 60_000);
    producer.write(&mut client, 0, "debit");
    let path = segments(&folder).remove(0);
    let before_marker = fs::read(&path).unwrap();
    producer.end(&mut client, true).unwrap();
    assert_eq!(committed_in(&mut client, "t", 0), ["debit"]);
    // A successor starts only once the commit is complete. Until then a restart would repeat the marker.
    Producer::start(&mut client, "p", V1, 60_000);
    broker.kill();
    fs::write(path, before_marker).unwrap();
    let (_, plan) = run(&["repair", "--data-dir", broker.data_dir().to_str().unwrap()]);
    assert!(plan.contains("lost its marker: it is aborted"), "{plan}");
    repair(broker.data_dir(), &["t-0", "--commit-in-doubt"]);
    assert_eq!(go_on(&mut broker), 2);
    assert_eq!(committed_in(&mut broker.client(), "t", 0)[..1], ["debit"]);
}

#[test]
fn lost_segments_at_either_end_take_the_only_copy_offline() {
    let values = large_values(10);
    for (gone, lost) in [(0..2, 0..6), (3..4, 9..10)] {
        let (mut broker, folder) = filled(&values);
        let last = folder.join("00000000000000000009.resume");
        wait_until("the last roll to be on record", || last.exists());
        commit(&broker, 10);
        broker.kill();
        segments(&folder)[gone]
            .iter()
            .for_each(|it| fs::remove_file(it).unwrap());
        broker.start_again();
        assert_offline(&broker);
        broker.stop();
        repair(broker.data_dir(), &["t-0"]);
        assert_eq!(go_on(&mut broker), 10);
        assert_holds(&broker, &[&values[..lost.start], &values[lost.end..]]);
    }
}

#[test]
fn the_scrub_finds_rot_in_the_only_copy_which_serves_all_but_that_batch() {
    let values = large_values(10);
    let (mut broker, folder) = filled(&values);
    broker.stop();
    flip(&segments(&folder)[1], 400_000);
    broker.start_again();
    wait_until(
        "the check to fail",
        || matches!(check(&broker), (Some(1), text) if text.contains("t-0 on broker 1")),
    );
    let mut client = broker.client();
    for offset in 0..10 {
        let fetched = client.fetch("t", 0, offset);
        if offset == 4 {
            assert_eq!(
                error_of(fetched.error_code),
                Some(ErrorCode::KafkaStorageError)
            );
        } else {
            let records = stored_records(&fetched.records.unwrap());
            assert!(records[0].offset == offset && records.iter().all(|it| it.offset != 4));
        }
    }
    broker.stop();
    assert!(repair(broker.data_dir(), &[]).contains("lost: 1 offset, 4 to 4"));
    assert_eq!(go_on(&mut broker), 10);
    assert_holds(&broker, &[&values[..4], &values[5..]]);
}

#[test]
fn the_scrub_goes_on_after_a_restart_where_it_had_come_to() {
    let (mut broker, folder) = filled(&large_values(30));
    broker.set("log.scrub.bytes.per.second", 1 << 20);
    broker.restart();
    let cursor = broker.data_dir().join("scrub-offset-checkpoint");
    let reached = wait_for("the scrub to note its place", || {
        let text = fs::read_to_string(&cursor).ok()?;
        text.trim_end().rsplit_once("t 0 ")?.1.parse::<usize>().ok()
    });
    broker.stop();
    let logs = segments(&folder);
    assert!((3..27).contains(&reached), "{reached}");
    flip(&logs[0], 1000);
    flip(&logs[8], 1000);
    broker.set("log.scrub.bytes.per.second", 1 << 30);
    broker.start_again();
    let [earlier, later] = [0, 8].map(|at| format!("{} is damaged", logs[at].display()));
    broker.wait_for_log(&earlier);
    let said = broker.stderr();
    assert!(said.find(&later).unwrap() < said.find(&earlier).unwrap());
}

#[test]
fn rot_behind_the_recovery_point_is_not_cut_as_a_torn_tail() {
    let values = Vec::from_iter((0..BATCHES).map(|n| n.to_string().repeat(100)));
    let (mut broker, folder) = filled(&values);
    broker.kill();
    let _ = fs::remove_file(broker.data_dir().join("recovery-point-offset-checkpoint"));
    let path = segments(&folder).remove(0);
    flip(&path, fs::read(&path).unwrap().len() / BATCHES * 2 + 100);
    broker.start_again();
    assert_offline(&broker);
    broker.stop();
    repair(broker.data_dir(), &[]);
    assert_eq!(go_on(&mut broker), BATCHES as i64);
    assert_holds(&broker, &[&values[..2], &values[3..]]);
}

#[test]
fn a_running_broker_and_an_unknown_partition_are_refused() {
    let (mut broker, _) = filled(&[]);
    let dir = broker.data_dir().to_str().unwrap().to_owned();
    let (code, text) = run(&["repair", "--data-dir", &dir, "--execute"]);
    assert!(code == Some(1) && text.contains("in use"), "{text}");
    broker.stop();
    let (code, text) = run(&["repair", "--data-dir", &dir, "t-1"]);
    assert!(
        code == Some(1) && text.contains("no replica of t-1"),
        "{text}"
    );
}
