//! The values of records: made once, stamped in place, and checked byte for byte when read.
//!
//! A value is a stamp followed by one of a pool of bodies. The stamp says who sent the record,
//! its place in that producer's stream to the partition, and when it was due. It ends with a hash
//! of those, the key, the partition and the run. The stamp also decides the body, so a reader
//! knows every byte that it should see without trusting the batch's CRC.

use super::stamp::{KEY_BYTES, MAX_PRODUCERS, PRODUCER_BITS, STAMP_BYTES, Stamp};
use super::template::{BatchTemplate, StampBytes};
use super::{Error, Workload, cannot};
use crate::client::Compression;

/// The result of checking a record.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum RecordCheck {
    Intact(Stamp),
    BodyChanged(Stamp),
    Unrecognisable,
}

/// Each thread has its own copy, because stamping writes to it.
#[derive(Clone)]
pub(super) struct Payloads {
    pool: Vec<u8>,
    value_bytes: usize,
    slot_mask: usize,
    /// With a template, the bodies repeat after a full batch of this many records.
    period: Option<u64>,
    template: Option<BatchTemplate>,
    run_id: u64,
}

impl Payloads {
    pub fn new(workload: &Workload, run_id: u64) -> Result<Self, Error> {
        let value_bytes = workload.record_size.0 as usize;
        // A codec must not meet a body twice in a batch. Without one, the pool should stay in cache.
        let pool_bytes = match workload.codec.0 {
            Compression::None => 64 << 10,
            _ => workload.batch_size.0 as usize,
        };
        let slots = pool_bytes.div_ceil(value_bytes).next_power_of_two();
        let mut pool = vec![0; slots * value_bytes];
        if let Some(path) = &workload.payload_file {
            let sample = std::fs::read(path).map_err(cannot(format!("read {}", path.display())))?;
            if sample.is_empty() {
                return Err(Error(format!(
                    "the payload file {} is empty",
                    path.display()
                )));
            }
            pool.iter_mut()
                .zip(sample.iter().cycle())
                .for_each(|(to, from)| *to = *from);
        } else {
            let random_bytes = (value_bytes as f64 * (1.0 - workload.compressibility)) as usize;
            let mut random = fastrand::Rng::with_seed(run_id);
            for value in pool.chunks_mut(value_bytes) {
                random.fill(&mut value[..random_bytes]);
            }
        }
        let mut payloads = Self {
            pool,
            value_bytes,
            slot_mask: slots - 1,
            period: None,
            template: None,
            run_id,
        };
        let records = workload.batch_records();
        let sends_full_batches = workload.rate == 0 || workload.backlog.0 > 0;
        if sends_full_batches && workload.keys == 0 && records > 1 {
            let value =
                |index| &payloads.pool[(index & (slots - 1)) * value_bytes..][..value_bytes];
            let values = Vec::from_iter((0..records).map(value));
            payloads.template = BatchTemplate::new(workload.codec.0.codec(), &values);
            payloads.period = payloads.template.as_ref().map(|_| records as u64);
        }
        Ok(payloads)
    }

    fn start_of(&self, stamp: Stamp) -> usize {
        let slot = match self.period {
            Some(period) => (stamp.sequence % period) as usize,
            None => (stamp.sequence as usize).wrapping_add(stamp.producer),
        };
        (slot & self.slot_mask) * self.value_bytes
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
        let (start, encoded) = (
            self.start_of(stamp),
            self.encode_stamp(stamp, partition_index, key),
        );
        let value = &mut self.pool[start..start + self.value_bytes];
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
                let start = self.start_of(stamp);
                if *body == self.pool[start + STAMP_BYTES..start + self.value_bytes] {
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
            let workload = Workload::load(name, Overrides::default()).unwrap();
            let (payloads, records) = (
                Payloads::new(&workload, 7).unwrap(),
                workload.batch_records(),
            );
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
    fn any_change_to_a_record_is_seen() {
        let workload = Workload::load("small", Overrides::default()).unwrap();
        let mut payloads = Payloads::new(&workload, 7).unwrap();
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
        let other_run = Payloads::new(&workload, 8).unwrap();
        assert_eq!(
            other_run.read(5, Some(&key), Some(&value)),
            RecordCheck::Unrecognisable
        );
    }
}
