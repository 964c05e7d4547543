//! Partition folders across restarts: damage, strays, deletion and a name used twice.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use hayase::protocol::ErrorCode;
use kafka_protocol::messages::DeleteTopicsRequest;

use crate::support::*;

fn first_segment(broker: &Broker, folder: &str) -> PathBuf {
    broker
        .data_dir()
        .join(folder)
        .join("00000000000000000000.log")
}

fn folders(data_dir: &Path, prefix: &str) -> Vec<String> {
    let names = fs::read_dir(data_dir)
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    names
        .map(|name| name.into_string().unwrap())
        .filter(|name| name.starts_with(prefix))
        .collect()
}

fn delete(client: &mut Client, topic: &str) {
    let request = DeleteTopicsRequest::default().with_topic_names(vec![topic_name(topic)]);
    assert_eq!(client.call(4, &request).responses[0].error_code, 0);
}

#[test]
fn a_torn_tail_is_cut_and_writing_goes_on() {
    let mut broker = Broker::start();
    broker.client().create_topic("t", 1);
    broker.client().append("t", 0, batch(&["kept"]));
    broker.kill();
    let path = first_segment(&broker, "t-0");
    let whole = fs::read(&path).unwrap();
    let mut torn = whole[..whole.len() - 3].to_vec();
    torn[7] = 1;
    fs::write(path, [whole, torn].concat()).unwrap();
    broker.start_again();
    assert_eq!(broker.client().append("t", 0, batch(&["next"])), 1);
    assert_eq!(broker.client().read_values("t", 0), ["kept", "next"]);
}

#[test]
fn damage_takes_one_partition_offline_and_keeps_its_bytes() {
    let mut broker = Broker::start();
    broker.client().create_topic("t", 2);
    for (partition, value) in [(0, "a"), (0, "b"), (0, "c"), (1, "whole")] {
        broker.client().append("t", partition, batch(&[value]));
    }
    broker.stop();
    let path = first_segment(&broker, "t-0");
    let whole = fs::read(&path).unwrap();
    let second = whole.len() / 3;
    let file = fs::File::options().write(true).open(&path).unwrap();
    file.write_all_at(b"\xff\xff", second as u64 + 63).unwrap();
    let damaged = fs::read(&path).unwrap();

    for _ in 0..2 {
        broker.start_again();
        let mut client = broker.client();
        assert_eq!(
            error_of(client.fetch("t", 0, 0).error_code),
            Some(ErrorCode::KafkaStorageError)
        );
        assert_eq!(
            error_of(client.produce("t", 0, batch(&["d"])).error_code),
            Some(ErrorCode::KafkaStorageError)
        );
        assert_eq!(client.read_values("t", 1), ["whole"]);
        broker.wait_for_log("t-0/00000000000000000000.log");
        broker.wait_for_log(&format!(" {second}"));
        broker.stop();
        assert_eq!(fs::read(&path).unwrap(), damaged);
        assert!(broker.data_dir().join(".hayase_cleanshutdown").exists());
    }
    fs::write(&path, whole).unwrap();
    broker.start_again();
    assert_eq!(broker.client().read_values("t", 0), ["a", "b", "c"]);
}

#[test]
fn a_folder_that_the_metadata_does_not_know_is_set_aside() {
    let mut other = Broker::start();
    for topic in ["t", "unknown"] {
        other.client().create_topic(topic, 1);
        other.client().append(topic, 0, batch(&["foreign"]));
    }
    other.stop();
    let foreign = fs::read(first_segment(&other, "t-0")).unwrap();

    let mut broker = Broker::start();
    broker.client().create_topic("t", 1);
    broker
        .client()
        .append("t", 0, batch(&["lost with its folder"]));
    broker.stop();
    fs::remove_dir_all(broker.data_dir().join("t-0")).unwrap();
    for folder in ["t-0", "unknown-0"] {
        fs::rename(
            other.data_dir().join(folder),
            broker.data_dir().join(folder),
        )
        .unwrap();
    }
    broker.start_again();
    broker.restart();
    let refusal = error_of(broker.client().fetch("t", 0, 0).error_code);
    assert_eq!(refusal, Some(ErrorCode::KafkaStorageError));
    let [stray] = &folders(broker.data_dir(), "t-0.")[..] else {
        panic!("one stray")
    };
    assert!(stray.ends_with("-stray"));
    assert_eq!(fs::read(first_segment(&broker, stray)).unwrap(), foreign);
    assert!(folders(broker.data_dir(), "unknown-0")[0].ends_with("-stray"));
}

#[test]
fn a_topic_made_again_inherits_neither_records_nor_checkpoints() {
    let mut broker = Broker::start();
    broker.client().create_topic("t", 2);
    broker
        .client()
        .append("t", 1, batch(&["old", "old", "old"]));
    broker.restart();
    let mut client = broker.client();
    delete(&mut client, "t");
    client.create_topic("t", 2);
    assert_eq!(client.append("t", 1, batch(&["new"])), 0);
    broker.kill_and_restart();
    assert_eq!(broker.client().read_values("t", 1), ["new"]);
    delete(&mut broker.client(), "t");
    wait_until("the folders to go", || {
        folders(broker.data_dir(), "t-").is_empty()
    });
}
