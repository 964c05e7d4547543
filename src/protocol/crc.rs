//! CRC-32C, the checksum of Kafka's batches and of Hayase's own files.

use crc_fast::{CrcAlgorithm, Digest};

pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The checksum of the bytes that gave `crc`, followed by `bytes`.
pub fn crc32c_append(crc: u32, bytes: &[u8]) -> u32 {
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, (!crc).into());
    digest.update(bytes);
    digest.finalize() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn it_agrees_with_another_implementation(length in 0..5000usize, split in 0..5000usize) {
            let bytes = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(length));
            let (first, second) = bytes.split_at(split.min(length));
            assert_eq!(crc32c(&bytes), ::crc32c::crc32c(&bytes));
            assert_eq!(crc32c_append(crc32c(first), second), crc32c(&bytes));
        }
    }
}
