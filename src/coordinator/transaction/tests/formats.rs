//! The records of `__transaction_state`.

use super::*;

#[test]
fn a_record_is_read_back_whole_and_never_from_a_part() {
    let (mut rig, last) = Rig::at_epoch(i16::MAX - 1);
    rig.add(last, &[0, 2]).unwrap();
    rig.decide(last, true, V2);
    let ending = rig.stored().clone();
    rig.settle();
    for stored in [ending, rig.stored().clone()] {
        let EncodedRecord { key, value } = record::encode(&ID, Some(&stored)).unwrap();
        let value = value.unwrap();
        assert_eq!(record::decode(&key, Some(&value)), Ok((ID, Some(stored))));
        for length in 0..value.len() {
            assert!(record::decode(&key, Some(&value[..length])).is_err());
        }
    }
}

#[test]
fn kafkas_older_value_is_read() {
    let fields: [&[u8]; 9] = [
        &0i16.to_be_bytes(),
        &7i64.to_be_bytes(),
        &3i16.to_be_bytes(),
        &500i32.to_be_bytes(),
        &[1],
        b"\0\0\0\x01\0\x01t",
        b"\0\0\0\x01\0\0\0\x02",
        &20i64.to_be_bytes(),
        &10i64.to_be_bytes(),
    ];
    let (id, stored) = record::decode(b"\0\0\0\x02id", Some(&fields.concat())).unwrap();
    let stored = stored.unwrap();
    assert_eq!(
        (id, stored.producer.id.0, stored.producer.epoch),
        (ID, 7, 3)
    );
    assert_eq!(
        (stored.timeout_ms, stored.state),
        (500, TransactionState::Ongoing)
    );
    assert_eq!((stored.updated_ms, stored.started_ms), (20, 10));
    assert_eq!(stored.partitions, partitions(&[2]));
}

/// Kafka stores no previous epoch, and its client repeats an EndTxn under that one.
#[test]
fn kafkas_end_of_a_version_2_transaction_recognises_a_retry() {
    let previous = |epoch: i16, state: u8, tags: &[u8]| {
        let fields: [&[u8]; 7] = [
            &1i16.to_be_bytes(),
            &7i64.to_be_bytes(),
            &epoch.to_be_bytes(),
            &500i32.to_be_bytes(),
            &[state, 1],
            &[0; 16],
            tags,
        ];
        let (_, stored) = record::decode(b"\0\0\0\x02id", Some(&fields.concat())).unwrap();
        stored
            .unwrap()
            .previous_producer
            .map(|it| (it.id.0, it.epoch))
    };
    let (ongoing, committed, version_2) = (1, 4, b"\x01\x02\x02\0\x02");
    assert_eq!(previous(3, committed, version_2), Some((7, 2)));
    assert_eq!(previous(3, ongoing, version_2), None);
    assert_eq!(previous(3, committed, b"\0"), None);
    let after_id_5 = b"\x02\0\x08\0\0\0\0\0\0\0\x05\x02\x02\0\x02";
    assert_eq!(previous(0, committed, after_id_5), Some((5, i16::MAX - 1)));
}
