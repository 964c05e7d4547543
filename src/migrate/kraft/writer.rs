//! Builds the files of a new metadata log. Equal inputs give equal bytes.

use super::control::{self, KraftVoter, SNAPSHOT_FOOTER};
use super::image::KraftImage;
use crate::protocol::batch::BatchBuilder;
use crate::protocol::fields::FormatError;
use crate::protocol::{LeaderEpoch, Offset};

/// Just below Kafka's limit. A voter copies a batch whole or not at all, so with one batch no voter
/// can be elected with a part of the metadata.
const BATCH_BYTES: usize = 7 << 20;
const TIMESTAMP_MS: i64 = 0;

/// A segment at offset 0 that holds all of `image`, in one epoch.
pub fn segment(image: &KraftImage, epoch: LeaderEpoch) -> Result<Vec<u8>, FormatError> {
    let (mut bytes, mut batch) = (Vec::new(), None);
    for (offset, value) in (0..).zip(image.to_values()?) {
        let builder =
            batch.get_or_insert_with(|| BatchBuilder::for_kraft(Offset(offset), epoch, false));
        builder.push(TIMESTAMP_MS, None, Some(&value), &[]);
        if let Some(full) = batch.take_if(|it| it.size_bytes() >= BATCH_BYTES) {
            bytes.extend_from_slice(&full.finish());
        }
    }
    bytes.extend(batch.into_iter().flat_map(BatchBuilder::finish));
    Ok(bytes)
}

/// The snapshot at offset 0 and epoch 0, which names the first voters of a dynamic quorum.
pub fn bootstrap_snapshot(voters: &[KraftVoter]) -> Result<Vec<u8>, FormatError> {
    let header = control::header_records(voters)?;
    let footer = [(SNAPSHOT_FOOTER, control::value(&[]))];
    let mut bytes = Vec::new();
    for (offset, records) in [(0, &header[..]), (header.len() as i64, &footer)] {
        let mut builder = BatchBuilder::for_kraft(Offset(offset), LeaderEpoch(0), true);
        for (control_type, value) in records {
            builder.push(
                TIMESTAMP_MS,
                Some(&control::key(*control_type)),
                Some(value),
                &[],
            );
        }
        bytes.extend_from_slice(&builder.finish());
    }
    Ok(bytes)
}
