//! Fuzzes the reader of Kafka's metadata log, and the conversions of what it accepts.

use std::sync::{Arc, LazyLock};

use super::kraft::{self, KraftImage, KraftLog};
use super::{acls, export, import, samples};
use crate::config::BrokerConfig;
use crate::fuzz_input::{Target, byte, piece, pieces, selected};
use crate::metadata::ClusterImage;
use crate::protocol::batch::{BatchBuilder, BatchHeader, Batches, HEADER_BYTES};
use crate::protocol::{LeaderEpoch, Offset};

static CONFIG: LazyLock<Arc<BrokerConfig>> = LazyLock::new(samples::config);

/// The first byte selects a list of records, a segment or a snapshot. Checksums are put right.
pub const KRAFT: Target = Target {
    run,
    seeds,
    max_heap_bytes: 8 << 20,
};

fn run(mut input: &[u8]) -> bool {
    let mut log = KraftLog::default();
    let read = match byte(&mut input) % 3 {
        0 => log.read_segment(&batch_of_pieces(input), true),
        1 => log.read_segment(&sealed(input), true),
        _ => KraftLog::from_snapshot(&sealed(input), Offset(7), LeaderEpoch(2)).map(|it| log = it),
    };
    if read.is_err() {
        return false;
    }
    let written = reread(&log.image);
    assert_eq!(reread(&written), written);
    let Ok(records) = import::to_records(&log, &CONFIG, &mut Vec::new()) else {
        return false;
    };
    let mut image = ClusterImage::empty(CONFIG.clone());
    records
        .iter()
        .for_each(|record| image.apply(record).unwrap());
    if let Ok(back) = export::to_kafka(&image, &mut Vec::new()) {
        assert_eq!(reread(&back), back);
        assert!(back.topics.keys().eq(log.image.topics.keys()));
        assert_eq!(back.credentials, log.image.credentials);
        for mut acl in log.image.acls.into_values() {
            acl.host = acls::in_javas_form(&acl.host);
            assert!(back.acls.values().any(|it| *it == acl));
        }
    }
    true
}

fn reread(image: &KraftImage) -> KraftImage {
    let (mut log, segment) = (KraftLog::default(), kraft::segment(image, LeaderEpoch(1)));
    log.read_segment(&segment.unwrap(), false).unwrap();
    log.image
}

fn batch_of_pieces(mut input: &[u8]) -> Vec<u8> {
    let mut builder = BatchBuilder::for_kraft(Offset(0), LeaderEpoch(1), false);
    while !input.is_empty() {
        builder.push(0, None, Some(piece(&mut input)), &[]);
    }
    builder.finish().into()
}

fn sealed(input: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for batch in Batches::new(input).flatten() {
        let (mut header, records): (BatchHeader, _) =
            (batch.header, &batch.bytes()[HEADER_BYTES..]);
        header.seal(records);
        bytes.extend([&header.encode(), records].concat());
    }
    bytes.extend(&input[bytes.len()..]);
    bytes
}

fn seeds() -> Vec<Vec<u8>> {
    let image = samples::image();
    let mut values = Vec::from_iter(image.to_values().unwrap().into_iter().map(Vec::from));
    values.extend(samples::later_records());
    selected([
        vec![pieces(values.iter().map(Vec::as_slice))],
        vec![kraft::segment(&image, LeaderEpoch(3)).unwrap()],
        vec![kraft::bootstrap_snapshot(&samples::voters()).unwrap()],
    ])
}
