//! Compression into the framings that every client reads.

use std::cell::Cell;

use flate2::{Compress, Crc, FlushCompress, Status};
use lz4::block::CompressionMode;
use zstd::zstd_safe::zstd_sys::ZSTD_EndDirective;
use zstd::zstd_safe::{CCtx, CParameter, InBuffer, OutBuffer, ResetDirective};

use super::{Compression, LZ4_MAGIC, LZ4_STORED, XERIAL_MAGIC, lz4_descriptor_checksum};

const BLOCK_BYTES: usize = 64 << 10;
/// Deflate, no optional fields, no time, unknown system.
const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
/// Independent blocks of up to 64 KiB, without checksums.
const LZ4_DESCRIPTOR: [u8; 2] = [0x60, 0x40];
const INFALLIBLE: &str = "a compressor with room for its output does not fail";

/// Each codec's level, as Kafka numbers them.
#[derive(Clone, Copy, Debug)]
pub struct Levels {
    pub gzip: i32,
    pub lz4: i32,
    pub zstd: i32,
}

impl Levels {
    /// Kafka's.
    pub const DEFAULT: Self = Self {
        gzip: -1,
        lz4: 9,
        zstd: 3,
    };
}

#[derive(Default)]
struct EncoderState {
    block: Vec<u8>,
    /// With its level.
    deflate: Option<(i32, Compress)>,
    snappy: Option<Box<snap::raw::Encoder>>,
    zstd: Option<CCtx<'static>>,
}

thread_local! {
    static CACHED_STATE: Cell<EncoderState> = Cell::default();
}

/// Compresses the records of one batch, given in pieces of any size.
pub struct Encoder {
    compression: Compression,
    levels: Levels,
    state: EncoderState,
    gzip_crc: Crc,
    out: Vec<u8>,
}

impl Encoder {
    /// The compressed bytes will be appended to `out`.
    pub fn new(compression: Compression, out: Vec<u8>) -> Self {
        Self::with_levels(compression, Levels::DEFAULT, out)
    }

    pub fn with_levels(compression: Compression, levels: Levels, mut out: Vec<u8>) -> Self {
        let mut state = CACHED_STATE.take();
        // Snappy's worst case for a block is the largest of any codec's.
        state
            .block
            .resize(snap::raw::max_compress_len(BLOCK_BYTES), 0);
        match compression {
            Compression::None => {}
            Compression::Gzip => {
                out.extend(GZIP_HEADER);
                state.deflate.take_if(|(level, _)| *level != levels.gzip);
                state.deflate.iter_mut().for_each(|(_, it)| it.reset());
            }
            Compression::Snappy => {
                out.extend(XERIAL_MAGIC);
                out.extend([0, 0, 0, 1, 0, 0, 0, 1]);
            }
            Compression::Lz4 => {
                out.extend(LZ4_MAGIC);
                out.extend(LZ4_DESCRIPTOR);
                out.push(lz4_descriptor_checksum(&LZ4_DESCRIPTOR));
            }
            Compression::Zstd => {
                let context = state.zstd.get_or_insert_with(CCtx::create);
                context
                    .reset(ResetDirective::SessionOnly)
                    .expect(INFALLIBLE);
                // The input's size is not known, so a high level would take up to 700 MiB for its
                // tables. These bounds are level 9's. 0 selects a level's own.
                let bound = |log: u32| if levels.zstd > 9 { log } else { 0 };
                for parameter in [
                    CParameter::CompressionLevel(levels.zstd),
                    CParameter::WindowLog(bound(22)),
                    CParameter::ChainLog(bound(20)),
                    CParameter::HashLog(bound(21)),
                ] {
                    context.set_parameter(parameter).expect(INFALLIBLE);
                }
            }
        }
        Self {
            compression,
            levels,
            state,
            gzip_crc: Crc::new(),
            out,
        }
    }

    pub fn write(&mut self, plain: &[u8]) {
        for piece in plain.chunks(BLOCK_BYTES) {
            match self.compression {
                Compression::None => self.out.extend_from_slice(piece),
                Compression::Gzip => self.deflate(piece, false),
                Compression::Snappy => self.snappy_block(piece),
                Compression::Lz4 => self.lz4_block(piece),
                Compression::Zstd => self.zstd(piece, false),
            }
        }
    }

    /// The length of the output so far. The compressor may still buffer more.
    pub fn written_bytes(&self) -> usize {
        self.out.len()
    }

    pub fn finish(mut self) -> Vec<u8> {
        match self.compression {
            Compression::None | Compression::Snappy => {}
            Compression::Gzip => {
                self.deflate(&[], true);
                self.out.extend(self.gzip_crc.sum().to_le_bytes());
                self.out.extend(self.gzip_crc.amount().to_le_bytes());
            }
            Compression::Lz4 => self.out.extend([0; 4]),
            Compression::Zstd => self.zstd(&[], true),
        }
        CACHED_STATE.set(self.state);
        self.out
    }

    fn deflate(&mut self, mut plain: &[u8], last: bool) {
        self.gzip_crc.update(plain);
        let EncoderState { deflate, block, .. } = &mut self.state;
        let level = u32::try_from(self.levels.gzip).map(flate2::Compression::new);
        let new = || {
            (
                self.levels.gzip,
                Compress::new(level.unwrap_or_default(), false),
            )
        };
        let (_, deflate) = deflate.get_or_insert_with(new);
        let flush = if last {
            FlushCompress::Finish
        } else {
            FlushCompress::None
        };
        loop {
            let (read_before, written_before) = (deflate.total_in(), deflate.total_out());
            let status = deflate.compress(plain, block, flush).expect(INFALLIBLE);
            plain = &plain[(deflate.total_in() - read_before) as usize..];
            let written = (deflate.total_out() - written_before) as usize;
            self.out.extend_from_slice(&block[..written]);
            if status == Status::StreamEnd || !last && plain.is_empty() {
                return;
            }
        }
    }

    fn snappy_block(&mut self, plain: &[u8]) {
        let EncoderState { snappy, block, .. } = &mut self.state;
        let snappy = snappy.get_or_insert_with(|| Box::new(snap::raw::Encoder::new()));
        let written = snappy.compress(plain, block).expect(INFALLIBLE);
        self.out.extend((written as u32).to_be_bytes());
        self.out.extend_from_slice(&block[..written]);
    }

    fn lz4_block(&mut self, plain: &[u8]) {
        let output = &mut self.state.block;
        let is_fast = self.levels.lz4 == Levels::DEFAULT.lz4;
        let mode = (!is_fast).then_some(CompressionMode::HIGHCOMPRESSION(self.levels.lz4));
        let written = lz4::block::compress_to_buffer(plain, mode, false, output).expect(INFALLIBLE);
        let (stored, flag) = if written < plain.len() {
            (&output[..written], 0)
        } else {
            (plain, LZ4_STORED)
        };
        self.out.extend((stored.len() as u32 | flag).to_le_bytes());
        self.out.extend_from_slice(stored);
    }

    fn zstd(&mut self, plain: &[u8], last: bool) {
        let EncoderState { zstd, block, .. } = &mut self.state;
        let context = zstd.get_or_insert_with(CCtx::create);
        let directive = if last {
            ZSTD_EndDirective::ZSTD_e_end
        } else {
            ZSTD_EndDirective::ZSTD_e_continue
        };
        let mut input = InBuffer::around(plain);
        loop {
            let mut output = OutBuffer::around(&mut block[..]);
            let buffered_bytes = context
                .compress_stream2(&mut output, &mut input, directive)
                .expect(INFALLIBLE);
            self.out.extend_from_slice(output.as_slice());
            if input.pos() == plain.len() && (!last || buffered_bytes == 0) {
                return;
            }
        }
    }
}
