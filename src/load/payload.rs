//! The values of records: made once, stamped in place, and checked byte for byte when read.
//!
//! A value is a stamp followed by one of a pool of bodies. The stamp says who sent the record,
//! its place in that producer's stream to the partition, and when it was due. It ends with a hash
//! of those, the key, the partition and the run. The stamp also decides the body, so a reader
//! knows every byte that it should see without trusting the batch's CRC.

use std::fs::File;
use std::io::Read;
use std::ops::Range;

use super::stamp::{KEY_BYTES, MAX_PRODUCERS, PRODUCER_BITS, STAMP_BYTES, Stamp};
use super::template::{BatchTemplate, StampBytes};
use super::workload::WeightedSize;
use super::{Error, Workload, cannot};
use crate::client::Compression;

/// The result of checking a record.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum RecordCheck {
    Intact(Stamp),
    BodyChanged(Stamp),
    Unrecognisable,
}

impl RecordCheck {
    pub fn stamp(&self) -> Option<Stamp> {
        match self {
            Self::Intact(stamp) | Self::BodyChanged(stamp) => Some(*stamp),
            Self::Unrecognisable => None,
        }
    }
}

/// The bodies of one size.
#[derive(Clone)]
struct BodyPool {
    bytes: Vec<u8>,
    value_bytes: usize,
    slot_mask: usize,
    weight: usize,
}

impl BodyPool {
    fn new(workload: &Workload, size: WeightedSize, run_id: u64, sample: &[u8]) -> Self {
        let value_bytes = size.bytes as usize;
        // A codec must not meet a body twice in a batch. Without one, the pool should stay in cache.
        let pool_bytes = match workload.codec.0 {
            Compression::None => 64 << 10,
            _ => workload.batch_size.0 as usize,
        };
        let slots = pool_bytes.div_ceil(value_bytes).next_power_of_two();
        let mut bytes = vec![0; slots * value_bytes];
        if sample.is_empty() {
            let random_bytes = (value_bytes as f64 * (1.0 - workload.compressibility)) as usize;
            let mut random = fastrand::Rng::with_seed(run_id ^ value_bytes as u64);
            for value in bytes.chunks_mut(value_bytes) {
                random.fill(&mut value[..random_bytes]);
            }
        }
        (bytes.iter_mut().zip(sample.iter().cycle())).for_each(|(to, from)| *to = *from);
        Self {
            bytes,
            value_bytes,
            slot_mask: slots - 1,
            weight: size.weight as usize,
        }
    }

    fn place_of(&self, slot: usize) -> Range<usize> {
        let start = (slot & self.slot_mask) * self.value_bytes;
        start..start + self.value_bytes
    }
}

/// The start of the workload's payload file, or nothing if it has none.
pub(super) fn read_sample(workload: &Workload) -> Result<Vec<u8>, Error> {
    let (Some(path), mut sample) = (&workload.payload_file, Vec::new()) else {
        return Ok(Vec::new());
    };
    let most_bytes = 2 * (workload.batch_size.0.max(64 << 10) + workload.record_size.max_bytes());
    let read = File::open(path).and_then(|file| file.take(most_bytes).read_to_end(&mut sample));
    match read.map_err(cannot(format!("read {}", path.display())))? {
        0 => Err(Error(format!(
            "the payload file {} is empty",
            path.display()
        ))),
        _ => Ok(sample),
    }
}

/// Each thread has its own copy, because stamping writes to it.
#[derive(Clone)]
pub(super) struct Payloads {
    pools: Vec<BodyPool>,
    /// With mixed sizes, successive records take these pools in turn. Each entry also counts the
    /// earlier ones of its pool.
    mix: Vec<(usize, usize)>,
    /// Where whole batches are sent, the bodies repeat after a full batch of this many records.
    period: Option<u64>,
    template: Option<BatchTemplate>,
    run_id: u64,
}

impl Payloads {
    /// The same arguments give the same values on any machine.
    pub fn new(workload: &Workload, run_id: u64, sample: &[u8]) -> Self {
        let sizes = workload.record_size.all();
        let pools = Vec::from_iter(
            sizes
                .iter()
                .map(|it| BodyPool::new(workload, *it, run_id, sample)),
        );
        let mut mix = Vec::new();
        if workload.record_size.is_mixed() {
            for (pool, size) in sizes.iter().enumerate() {
                mix.extend((0..size.weight as usize).map(|earlier| (pool, earlier)));
            }
            fastrand::Rng::with_seed(run_id).shuffle(&mut mix);
        }
        let records = workload.batch_records();
        let sends_full_batches = (workload.rate.0 == 0 || workload.backlog.0 > 0)
            && workload.keys.0 == 0
            && !workload.has_transactions();
        let period =
            (sends_full_batches && mix.is_empty() && records > 1).then_some(records as u64);
        let template = period.and_then(|_| {
            let value = |index| &pools[0].bytes[pools[0].place_of(index)];
            BatchTemplate::new(
                workload.codec.0.codec(),
                &Vec::from_iter((0..records).map(value)),
            )
        });
        Self {
            pools,
            mix,
            period,
            template,
            run_id,
        }
    }

    /// The pool of a record's value, and its place there.
    #[inline]
    fn locate(&self, stamp: Stamp, partition_index: usize) -> (usize, Range<usize>) {
        let turn = (stamp.sequence as usize).wrapping_add(stamp.producer);
        let (pool, slot) = match self.period {
            Some(period) => (0, (stamp.sequence % period) as usize),
            None if self.mix.is_empty() => (0, turn),
            None => {
                // Each stream starts elsewhere in the mix, or a rare size would come in all at once.
                let start = self.hash([stamp.producer as u64, partition_index as u64, 0, 0]);
                let turn = turn.wrapping_add(start as usize);
                let (pool, earlier) = self.mix[turn % self.mix.len()];
                (
                    pool,
                    turn / self.mix.len() * self.pools[pool].weight + earlier,
                )
            }
        };
        (pool, self.pools[pool].place_of(slot))
    }

    /// The template of a full batch whose first record has this sequence number, if there is one.
    pub fn template_at(&self, sequence: u64) -> Option<&BatchTemplate> {
        (self.template.as_ref())
            .filter(|_| self.period.is_some_and(|it| sequence.is_multiple_of(it)))
    }

    fn hash(&self, words: [u64; 4]) -> u32 {
        let mixed = words.into_iter().fold(self.run_id, |state, word| {
            let product = (state ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            product ^ (product >> 32)
        });
        mixed as u32
    }

    /// `partition_index` is the partition's index among all partitions of the run.
    #[inline]
    pub fn encode_stamp(
        &self,
        stamp: Stamp,
        partition_index: usize,
        key: Option<[u8; KEY_BYTES]>,
    ) -> StampBytes {
        let identity = stamp.sequence << PRODUCER_BITS | stamp.producer as u64;
        let key = key.map_or(0, u64::from_le_bytes);
        let hash = self.hash([identity, stamp.due_us, partition_index as u64, key]);
        let mut bytes = [0; STAMP_BYTES];
        bytes[..8].copy_from_slice(&identity.to_le_bytes());
        bytes[8..16].copy_from_slice(&stamp.due_us.to_le_bytes());
        bytes[16..].copy_from_slice(&hash.to_le_bytes());
        bytes
    }

    /// The value of a record.
    pub fn value(
        &mut self,
        stamp: Stamp,
        partition_index: usize,
        key: Option<[u8; KEY_BYTES]>,
    ) -> &[u8] {
        let (pool, place) = self.locate(stamp, partition_index);
        let encoded = self.encode_stamp(stamp, partition_index, key);
        let value = &mut self.pools[pool].bytes[place];
        value[..STAMP_BYTES].copy_from_slice(&encoded);
        value
    }

    pub fn read(
        &self,
        partition_index: usize,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
    ) -> RecordCheck {
        match self.read_stamp(partition_index, key, value) {
            None => RecordCheck::Unrecognisable,
            Some((stamp, body)) => {
                let (pool, place) = self.locate(stamp, partition_index);
                if *body == self.pools[pool].bytes[place][STAMP_BYTES..] {
                    RecordCheck::Intact(stamp)
                } else {
                    RecordCheck::BodyChanged(stamp)
                }
            }
        }
    }

    fn read_stamp<'a>(
        &self,
        partition_index: usize,
        key: Option<&[u8]>,
        value: Option<&'a [u8]>,
    ) -> Option<(Stamp, &'a [u8])> {
        let key = match key {
            Some(key) => u64::from_le_bytes(key.try_into().ok()?),
            None => 0,
        };
        let (identity, rest) = value?.split_first_chunk()?;
        let (due_us, rest) = rest.split_first_chunk()?;
        let (hash, body) = rest.split_first_chunk()?;
        let (identity, due_us) = (u64::from_le_bytes(*identity), u64::from_le_bytes(*due_us));
        let stamp = Stamp {
            producer: (identity % MAX_PRODUCERS) as usize,
            sequence: identity >> PRODUCER_BITS,
            due_us,
        };
        (self.hash([identity, due_us, partition_index as u64, key]) == u32::from_le_bytes(*hash))
            .then_some((stamp, body))
    }
}

/// A key's number in hexadecimal, so that other tools can print it.
pub(super) fn key(number: u32) -> [u8; KEY_BYTES] {
    std::array::from_fn(|digit| b"0123456789abcdef"[(number >> (28 - 4 * digit)) as usize & 15])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::Overrides;
    use crate::protocol::batch::{self, Batch};

    #[test]
    fn a_stamped_template_is_a_valid_batch_of_intact_records() {
        for name in ["bulk", "small", "compressed", "compressed-zstd"] {
            let workload = Workload::load(name, None, Overrides::default()).unwrap();
            let (payloads, records) = (Payloads::new(&workload, 7, &[]), workload.batch_records());
            let stamp = |index: usize| Stamp {
                producer: 3,
                sequence: (5 * records + index) as u64,
                due_us: 99,
            };
            assert!(payloads.template_at(stamp(1).sequence).is_none());
            let template = payloads.template_at(stamp(0).sequence).expect(name);
            let stamp_of = |index| payloads.encode_stamp(stamp(index), 2, None);
            let bytes = template.stamp(Vec::new(), 1234, stamp_of).finish();
            let valid = batch::validate(bytes.clone(), &Default::default(), 1234).unwrap();
            assert_eq!(valid.header.compression(), Ok(workload.codec.0.codec()));
            let (mut checks, mut scratch) = (Vec::new(), Vec::new());
            let batch = Batch::parse(&bytes).unwrap();
            for record in batch.records(&mut scratch).unwrap().map(Result::unwrap) {
                checks.push((
                    record.timestamp_ms,
                    payloads.read(2, record.key, record.value),
                ));
            }
            let expected = (0..records).map(|index| (1234, RecordCheck::Intact(stamp(index))));
            assert_eq!(checks, Vec::from_iter(expected));
        }
    }

    #[test]
    fn mixed_sizes_come_in_their_proportions_and_a_wrong_size_is_seen() {
        let mut payloads =
            Payloads::new(&Workload::with(&[("record-size", "9x100+1x5000")]), 7, &[]);
        let mut large = 0;
        for sequence in 0..1000 {
            let stamp = Stamp {
                producer: 1,
                sequence,
                due_us: 0,
            };
            let value = payloads.value(stamp, 3, None).to_vec();
            assert_eq!(
                payloads.read(3, None, Some(&value)),
                RecordCheck::Intact(stamp)
            );
            if value.len() == 5000 {
                large += 1;
                assert_eq!(
                    payloads.read(3, None, Some(&value[..100])),
                    RecordCheck::BodyChanged(stamp)
                );
            }
        }
        assert_eq!(large, 100);
    }

    #[test]
    fn any_change_to_a_record_is_seen() {
        let workload = Workload::load("small", None, Overrides::default()).unwrap();
        let mut payloads = Payloads::new(&workload, 7, &[]);
        let stamp = Stamp {
            producer: 3,
            sequence: 1 << 33,
            due_us: 99,
        };
        let (key, other_key) = (key(0xab), key(0xac));
        let value = payloads.value(stamp, 5, Some(key)).to_vec();
        let intact = |partition_index, key, value: &[u8]| {
            matches!(
                payloads.read(partition_index, key, Some(value)),
                RecordCheck::Intact(_)
            )
        };
        assert_eq!(
            payloads.read(5, Some(b"000000ab"), Some(&value)),
            RecordCheck::Intact(stamp)
        );
        for bit in 0..value.len() * 8 {
            let mut changed = value.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert!(!intact(5, Some(&key), &changed), "bit {bit}");
        }
        assert!(!intact(6, Some(&key), &value));
        assert!(!intact(5, Some(&other_key), &value));
        assert!(!intact(5, None, &value));
        assert!(!intact(5, Some(&key), &value[..99]));
        let other_run = Payloads::new(&workload, 8, &[]);
        assert_eq!(
            other_run.read(5, Some(&key), Some(&value)),
            RecordCheck::Unrecognisable
        );
    }
}
