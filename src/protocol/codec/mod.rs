//! Kafka's four compression codecs, in the framings that its clients use.
//!
//! A decoder yields its output a window at a time and trusts no claimed size, so a small input cannot
//! cost much memory. Each thread keeps its codec state from one batch to the next.

mod decode;
mod encode;
#[cfg(test)]
mod tests;

use std::fmt;

pub use decode::{Decoder, decompress};
pub use encode::{Encoder, Levels};

/// The most that one batch may decompress to. It bounds the CPU time of validating a batch.
pub const MAX_DECOMPRESSED_BYTES: usize = 128 << 20;

/// The first bytes of Java's snappy framing. Two version numbers follow, then blocks with their lengths.
const XERIAL_MAGIC: &[u8; 8] = b"\x82SNAPPY\0";
const LZ4_MAGIC: [u8; 4] = 0x184d_2204_u32.to_le_bytes();
/// Set in an lz4 block's length when the block is stored uncompressed.
const LZ4_STORED: u32 = 1 << 31;

/// The checksum byte that ends an lz4 frame's descriptor.
fn lz4_descriptor_checksum(descriptor: &[u8]) -> u8 {
    (twox_hash::XxHash32::oneshot(0, descriptor) >> 8) as u8
}

/// A batch's codec. The numbers are those in its attributes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Compression {
    #[default]
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

impl Compression {
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub(super) fn from_id(id: i16) -> Option<Self> {
        Self::ALL.get(id as usize).copied()
    }

    /// Kafka's name for the codec.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Gzip => "gzip",
            Self::Snappy => "snappy",
            Self::Lz4 => "lz4",
            Self::Zstd => "zstd",
        }
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Why records could not be decompressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CodecError {
    #[error("the records are not valid {0} data")]
    Corrupt(Compression),
    #[error("the records decompress to more than {} MiB", MAX_DECOMPRESSED_BYTES >> 20)]
    TooLarge,
}
