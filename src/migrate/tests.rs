//! The metadata on its way from Kafka and back.

use std::sync::Arc;

use super::error::MigrateError;
use super::kraft::{self, KraftError, KraftImage, KraftLog, KraftPartition, resource};
use super::samples::{self, ORDERS, change, record};
use super::{export, import};
use crate::config::{self, Sources};
use crate::metadata::{ClusterImage, TRANSACTIONS_TOPIC};
use crate::protocol::batch::BatchBuilder;
use crate::protocol::{LeaderEpoch, NodeId, Offset};

const EPOCH: LeaderEpoch = LeaderEpoch(5);

fn log_of(image: &KraftImage) -> KraftLog {
    let mut log = KraftLog::default();
    log.read_segment(&kraft::segment(image, EPOCH).unwrap(), false)
        .unwrap();
    log
}

fn batch(base: Offset, values: &[Vec<u8>]) -> Vec<u8> {
    let mut builder = BatchBuilder::for_kraft(base, EPOCH, false);
    values
        .iter()
        .for_each(|value| builder.push(0, None, Some(value), &[]));
    builder.finish().into()
}

/// The sample cluster after these records.
fn after(values: &[Vec<u8>]) -> Result<KraftLog, KraftError> {
    let mut log = log_of(&samples::image());
    log.read_segment(&batch(log.end, values), true)
        .map(|()| log)
}

fn orders(image: &KraftImage) -> &KraftPartition {
    &image.topics[&ORDERS].partitions[&0]
}

fn imported(kafka: &KraftImage) -> Result<(ClusterImage, Vec<String>), MigrateError> {
    let (config, mut notes) = (samples::config(), Vec::new());
    let mut image = ClusterImage::empty(config.clone());
    for record in import::to_records(&log_of(kafka), &config, &mut notes)? {
        image.apply(&record).unwrap();
    }
    Ok((image, notes))
}

fn edited(edit: impl FnOnce(&mut KraftImage)) -> KraftImage {
    let mut image = samples::image();
    edit(&mut image);
    image
}

fn round_trip(kafka: &KraftImage) -> Result<KraftImage, MigrateError> {
    export::to_kafka(&imported(kafka)?.0, &mut Vec::new())
}

#[test]
fn a_written_log_and_its_voters_are_read_back() {
    let log = log_of(&samples::image());
    assert_eq!((log.image, log.epoch), (samples::image(), EPOCH));
    let bytes = kraft::bootstrap_snapshot(&samples::voters()).unwrap();
    let read = |bytes| KraftLog::from_snapshot(bytes, Offset(0), LeaderEpoch(0));
    assert_eq!(read(&bytes).unwrap().voters, samples::voters());
    assert!((0..bytes.len()).all(|length| read(&bytes[..length]).is_err()));
}

#[test]
fn a_change_raises_the_leader_epoch_whenever_it_names_a_leader() {
    let epochs = |tags: &[(u8, &[u8])]| {
        let log = after(&[change(tags)]).unwrap();
        let partition = orders(&log.image);
        (
            partition.leader,
            partition.leader_epoch,
            partition.partition_epoch,
        )
    };
    assert_eq!(epochs(&[(0, &[1]), (99, b"unknown")]), (3, 4, 10));
    assert_eq!(epochs(&[(1, &3_i32.to_be_bytes())]), (3, 5, 10));
    assert_eq!(epochs(&[(1, &(-1_i32).to_be_bytes())]), (-1, 5, 10));
    assert_eq!(epochs(&[(1, &(-2_i32).to_be_bytes())]), (3, 4, 10));
}

#[test]
fn a_metadata_transaction_counts_only_once_it_has_ended() {
    let [begin, end, abort] = [23, 24, 25].map(|kind| record(kind, &[]));
    let removal = record(9, &ORDERS);
    let has_topic = |values: &[&Vec<u8>]| {
        let image = after(&Vec::from_iter(values.iter().copied().cloned()))
            .unwrap()
            .image;
        let has_settings = image
            .configs
            .contains_key(&(resource::TOPIC, "orders".into()));
        assert_eq!(has_settings, !image.topics.is_empty());
        has_settings
    };
    assert!(has_topic(&[&begin, &removal]));
    assert!(has_topic(&[&begin, &removal, &abort]));
    assert!(!has_topic(&[&begin, &removal, &end]));
    assert!(after(&[end]).is_err());
}

#[test]
fn an_unknown_type_or_version_is_refused() {
    for value in [
        record(30, &[]),
        record(13, &[]),
        vec![1, 20, 1, 0],
        vec![2, 20, 0, 0],
    ] {
        assert!(matches!(
            after(&[value]),
            Err(KraftError::UnknownRecord { .. })
        ));
    }
}

#[test]
fn only_the_end_of_the_last_segment_may_be_torn() {
    let batches = [0, 1, 2].map(|base| batch(Offset(base), &[record(20, &[])]));
    let end_of = |bytes: &[u8], is_last| {
        let mut log = KraftLog::default();
        log.read_segment(bytes, is_last).ok().map(|()| log.end.0)
    };
    let mut bytes = batches.concat();
    assert_eq!(end_of(&[&bytes[..], &[0; 500]].concat(), true), Some(3));
    assert_eq!(end_of(&bytes[..bytes.len() - 1], true), Some(2));
    assert_eq!(end_of(&bytes[..bytes.len() - 1], false), None);
    assert_eq!(end_of(&[&batches[0][..], &batches[2]].concat(), true), None);
    bytes[batches[0].len() + 30] ^= 1;
    assert_eq!(end_of(&bytes, true), None);
}

#[test]
fn an_import_fences_every_broker_and_trusts_only_the_isr_and_the_elr() {
    let (image, notes) = imported(&samples::image()).unwrap();
    let brokers = Vec::from_iter(image.brokers().map(|it| (it.epoch(), it.is_fenced())));
    assert_eq!(brokers, [(10, true), (20, true), (30, true)]);
    let topic = image.topic("orders").unwrap();
    let state = &topic.partitions[0];
    assert_eq!((state.leader, state.leader_epoch.0), (None, 5));
    assert_eq!(
        (&state.isr, &state.elr),
        (&vec![], &vec![NodeId(2), NodeId(3)])
    );
    assert_eq!((topic.config.retention_ms, topic.min_isr(state)), (1000, 2));
    assert_eq!(
        import::CLIENT_FEATURES.map(|name| image.feature_level(name)),
        [0, 2]
    );
    assert!(image.kafka_origin().unwrap().first_index >= 30);
    assert!(
        notes.len() == 2 && notes[0].contains("of.a.plug-in of broker 2"),
        "{notes:?}"
    );
}

#[test]
fn a_round_trip_changes_only_leaders_and_epochs() {
    let (mut back, kafka) = (round_trip(&samples::image()).unwrap(), samples::image());
    let partition = orders(&back);
    assert_eq!((partition.leader, partition.leader_epoch), (-1, 6));
    assert_eq!((&partition.isr, &partition.elr), (&vec![], &vec![2, 3]));
    back.topics = kafka.topics.clone();
    assert_eq!(back, kafka);

    let without_elr = edited(|it| _ = it.features.remove("eligible.leader.replicas.version"));
    assert_eq!(orders(&round_trip(&without_elr).unwrap()).isr, [2, 3]);
    let of_transactions =
        edited(|it| it.topics.get_mut(&ORDERS).unwrap().name = TRANSACTIONS_TOPIC.into());
    assert!(orders(&round_trip(&of_transactions).unwrap()).leader_epoch > 1_000_000);
}

#[test]
fn what_cannot_be_carried_safely_is_refused() {
    type Case = (fn(&mut KraftImage), &'static str);
    let cases: [Case; 5] = [
        (
            |it| it.acls.values_mut().for_each(|acl| acl.operation = 99),
            "User:eve",
        ),
        (
            |it| {
                it.acls
                    .values_mut()
                    .for_each(|acl| acl.host = "10.0.0.0/99".into())
            },
            "host",
        ),
        (
            |it| _ = it.features.insert("metadata.version".into(), 21),
            "deny single addresses",
        ),
        (
            |it| {
                let settings = it
                    .configs
                    .get_mut(&(resource::TOPIC, "orders".into()))
                    .unwrap();
                settings.insert("remote.storage.enable".into(), "true".into());
            },
            "tiered",
        ),
        (
            |it| {
                let partitions = &mut it.topics.get_mut(&ORDERS).unwrap().partitions;
                partitions.insert(2, partitions[&0].clone());
            },
            "partition 1 is missing",
        ),
    ];
    for (edit, message) in cases {
        let refusal = round_trip(&edited(edit)).unwrap_err().to_string();
        assert!(refusal.contains(message), "{refusal}");
    }
}

#[test]
fn only_an_unfinished_migration_from_zookeeper_is_refused() {
    let is_accepted = |state| {
        let log = after(&[record(21, &[state])]).unwrap();
        import::to_records(&log, &samples::config(), &mut Vec::new()).is_ok()
    };
    assert_eq!([0, 1, 2, 3].map(is_accepted), [true, false, false, true]);
}

#[test]
fn the_controller_with_the_latest_log_writes_the_highest_epoch() {
    let (image, _) = imported(&samples::image()).unwrap();
    let epochs = |term, index| export::epochs(&image, term, index);
    let in_order = [(1, 30), (2, 40), (2, 43), (3, 41)].map(|it| epochs(it.0, it.1).unwrap());
    assert!(in_order.is_sorted_by(|a, b| a.0 < b.0 && a.1 == b.1));
    assert!(EPOCH < in_order[0].0 && in_order[3].0 < in_order[3].1);
    assert!(epochs(u64::MAX, 50).is_err());
}

#[test]
fn a_damaged_epoch_is_never_taken_for_the_latest() {
    let mut bytes = [0, 1].map(|base| batch(Offset(base), &[record(20, &[])]));
    let high_byte_of_epoch = 12;
    bytes[0][high_byte_of_epoch] ^= 1;
    let refusal = KraftLog::default()
        .read_segment(&bytes.concat(), true)
        .unwrap_err();
    assert!(
        refusal.to_string().contains("offset 1 has epoch 5"),
        "{refusal}"
    );

    let dir = tempfile::tempdir().unwrap();
    let reads = |quorum_epoch| {
        let edits = kraft::create_folder(dir.path(), &samples::image(), &[], EPOCH, quorum_epoch);
        edits.unwrap().iter().for_each(|edit| edit.apply().unwrap());
        kraft::read_folder(dir.path()).is_ok()
    };
    assert!(reads(EPOCH) && !reads(LeaderEpoch(4)));
}

#[test]
fn no_acl_grants_more_after_a_migration() {
    let (deny, allow) = (2, 3);
    let host_after = |host: &str, permission, level| {
        let kafka = edited(|it| {
            it.features.insert("metadata.version".into(), level);
            let acl = it.acls.values_mut().next().unwrap();
            (acl.host, acl.permission) = (host.into(), permission);
        });
        Some(round_trip(&kafka).ok()?.acls.pop_first()?.1.host)
    };
    let in_full = "2001:db8:0:0:0:0:0:1";
    assert_eq!(host_after("2001:db8::1", deny, 33).unwrap(), in_full);
    assert_eq!(host_after("::ffff:10.0.0.1", deny, 33).unwrap(), "10.0.0.1");
    assert_eq!(host_after(in_full, allow, 33).unwrap(), in_full);
    assert_eq!(host_after("10.0.0.0/8", allow, 33).unwrap(), "10.0.0.0/8");
    assert_eq!(host_after("2001:db8::1", allow, 33), None);
    assert_eq!(host_after("10.0.0.0/8", allow, 30), None);
}

#[test]
fn a_protective_dynamic_setting_must_be_in_the_nodes_file() {
    let in_file = [
        ("controller.quorum.voters", "1@127.0.0.1:1"),
        ("delete.topic.enable", "false"),
    ];
    let flags = in_file
        .map(|(key, value)| (key.into(), value.into()))
        .into();
    let config = Arc::new(
        config::load(Sources {
            flags,
            ..Sources::default()
        })
        .unwrap()
        .0,
    );
    let is_accepted = |broker: &str, key: &str, value: &str| {
        let kafka = edited(|it| {
            let values = [(key.into(), value.into())].into();
            it.configs.insert((resource::BROKER, broker.into()), values);
        });
        import::to_records(&log_of(&kafka), &config, &mut Vec::new()).is_ok()
    };
    let client_auth = "listener.name.ssl.ssl.client.auth";
    let by_broker = ["1", "", "3"].map(|broker| is_accepted(broker, client_auth, "required"));
    assert_eq!(by_broker, [false, false, true]);
    let by_value = ["false", "true"].map(|value| is_accepted("1", "delete.topic.enable", value));
    assert_eq!(by_value, [true, false]);
}
