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
