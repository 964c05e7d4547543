//! Consumers that meet a damaged batch: they say so, hand over nothing wrong, and ask again.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;

use hayase::client::ErrorKind;
use hayase::protocol::batch::HEADER_BYTES;

use super::consumer::mock_reader;
use super::mock::{Flip, Mock, TOPIC};
use super::{BRIEFLY, create, number_in, start};
use crate::support::{Running, Shell, batch, wait_until};

/// The base offset and the length, which the CRC does not cover.
const UNCHECKED_BITS: usize = 96;
const BATCHES: [[&str; 3]; 3] = [["0", "1", "2"], ["3", "4", "5"], ["6", "7", "8"]];

/// Each partition has [`BATCHES`], and serves batch `damaged` with one of `bits` flipped.
fn damaged_mock(damaged: usize, bits: std::ops::Range<usize>) -> Mock {
    let mock = Mock::start(bits.len());
    mock.state().fetch_tail_bytes = 10_000;
    for (partition, bit) in mock.state().partitions.iter_mut().zip(bits) {
        for values in BATCHES {
            partition.append(&batch(&values)).unwrap();
        }
        partition.flip = Some(Flip {
            batch: damaged,
            bit,
        });
    }
    mock
}

#[test]
fn any_flipped_bit_of_an_offset_or_a_length_is_reported_and_read_once_mended() {
    for (from, damaged) in [
        (0, 0),
        (0, 1),
        (0, 2),
        (3, 1),
        (3, 2),
        (4, 1),
        (6, 2),
        (7, 2),
        (8, 2),
    ] {
        let mock = damaged_mock(damaged, 0..UNCHECKED_BITS);
        let mut consumer = mock_reader(&mock, &[from.into(); UNCHECKED_BITS]);
        let (mut read, mut reported) = (vec![Vec::new(); UNCHECKED_BITS], BTreeSet::new());
        wait_until("every record", || {
            loop {
                match consumer.poll(BRIEFLY) {
                    Ok(None) => return read.iter().all(|numbers| numbers.last() == Some(&8)),
                    Ok(Some(record)) => {
                        assert_eq!(record.offset(), i64::from(number_in(&record)));
                        read[record.partition() as usize].push(number_in(&record));
                    }
                    Err(error) => {
                        let bit = error.partition().unwrap().partition as usize;
                        let place = format!("cannot read offset {}", from.max(3 * damaged as i32));
                        assert_eq!(error.kind(), ErrorKind::Corrupt);
                        assert!(error.to_string().contains(&place), "{error}");
                        assert!(reported.insert(bit), "{error}");
                        mock.state().partitions[bit].flip = None;
                    }
                }
            }
        });
        assert_eq!(read, vec![Vec::from_iter(from..9); UNCHECKED_BITS]);
        assert_eq!(reported.len(), UNCHECKED_BITS);
        assert!(consumer.obstacle().is_none());
    }
}

#[test]
fn consume_warns_asks_for_the_same_batch_again_and_goes_on_once_it_is_mended() {
    let in_a_record = 8 * (HEADER_BYTES + 3);
    let mock = damaged_mock(1, in_a_record..in_a_record + 1);
    let mut command = Shell(mock.address()).command(&format!("consume {TOPIC} --from 0 -n 9"));
    let mut consume = Running(command.spawn().unwrap());
    let mut warnings = BufReader::new(consume.0.stderr.take().unwrap()).lines();
    let warning = warnings.next().unwrap().unwrap();
    assert!(
        warning.starts_with("warning: mock-0: cannot read offset 3"),
        "{warning}"
    );
    wait_until("eight fetches in a row of the batch", || {
        mock.state().partitions[0].fetched.ends_with(&[3; 8])
    });
    mock.state().partitions[0].flip = None;
    assert!(consume.wait_for_exit().success());
    let printed = std::io::read_to_string(consume.0.stdout.take().unwrap()).unwrap();
    assert_eq!(printed, BATCHES.concat().join("\n") + "\n");
    assert_eq!(warnings.count(), 0);
}

#[test]
fn consume_gives_up_on_damage_that_stays_while_other_partitions_go_on() {
    let (broker, address) = start();
    let (offset, length, record) = (7, 9, HEADER_BYTES + 3);
    let commands = [(offset, "-e"), (length, "-g g"), (record, "--from 0")].map(|(at, options)| {
        let (topic, mut client) = (format!("t{at}"), broker.client());
        create(&address, &topic, 2);
        for values in BATCHES {
            client.append(&topic, 0, batch(&values));
        }
        let path = format!("{topic}-0/00000000000000000000.log");
        let path = broker.data_dir().join(path);
        let bytes = std::fs::read(&path).unwrap();
        let at = bytes.len() / 3 + at;
        let log = File::options().write(true).open(path).unwrap();
        log.write_all_at(&[bytes[at] ^ 4], at as u64).unwrap();
        let line = format!("consume {topic} {options} --timeout 2s");
        let child = Shell(address.clone()).command(&line).spawn().unwrap();
        (topic, Running(child))
    });
    for (topic, mut consume) in commands {
        let mut client = broker.client();
        wait_until("it gives up", || {
            client.append(&topic, 1, batch(&["other"]));
            consume.0.try_wait().unwrap().is_some()
        });
        let errors = std::io::read_to_string(consume.0.stderr.take().unwrap()).unwrap();
        assert_eq!(consume.wait_for_exit().code(), Some(1), "{errors}");
        let last = errors.lines().last().unwrap();
        assert!(last.starts_with(&format!("error: {topic}-0: ")), "{errors}");
        assert!(
            last.contains("offset 3") && last.contains("gave up"),
            "{errors}"
        );
        let printed = std::io::read_to_string(consume.0.stdout.take().unwrap()).unwrap();
        assert_eq!(printed.replace("other\n", ""), "0\n1\n2\n");
    }
}
