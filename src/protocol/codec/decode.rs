//! Decompression, one window at a time.
//!
//! Memory is 64 KiB for gzip, one block for lz4 (4 MiB at most) and snappy (22 times the block's
//! compressed size at most), and 2 MiB and the frame's history for zstd (8 MiB at most).

use std::cell::Cell;
use std::hash::Hasher;
use std::sync::LazyLock;

use flate2::{Crc, Decompress, FlushDecompress, Status};
use memchr::memmem::Finder;
use twox_hash::XxHash32;
use zstd::zstd_safe::{
    DCtx, DParameter, InBuffer, OutBuffer, ResetDirective, find_frame_compressed_size,
};

use super::{
    CodecError, Compression, LZ4_MAGIC, LZ4_STORED, MAX_DECOMPRESSED_BYTES, XERIAL_MAGIC,
    lz4_descriptor_checksum,
};

const WINDOW_BYTES: usize = 64 << 10;
/// A window that grew past this is not kept for the next batch.
const KEPT_WINDOW_BYTES: usize = 4 << 20;
/// Snappy's densest element copies 64 bytes and takes 3.
const SNAPPY_MAX_RATIO: usize = 22;
/// Each further byte of an lz4 match length adds 255 bytes at most.
const LZ4_MAX_RATIO: usize = 255;
const ZSTD_ONE_STEP_BYTES: usize = 2 << 20;
/// Enough for every zstd level up to 19.
const ZSTD_MAX_HISTORY_LOG: u32 = 23;

/// Finds the least that liblz4 writes for a match at offset 0.
static LZ4_ZERO_MATCH: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(&[0; 4]));

#[derive(Default)]
struct DecoderState {
    window: Vec<u8>,
    inflate: Option<Decompress>,
    zstd: Option<DCtx<'static>>,
}

impl DecoderState {
    fn window(window: &mut Vec<u8>, size_bytes: usize) -> &mut [u8] {
        if window.len() < size_bytes {
            *window = vec![0; size_bytes];
        }
        &mut window[..size_bytes]
    }
}

thread_local! {
    static CACHED_STATE: Cell<DecoderState> = Cell::default();
}

/// Where the decoder is in its input.
enum DecodeStage {
    Start,
    Plain,
    GzipMember(Crc),
    XerialBlocks,
    Lz4Blocks(Lz4Frame),
    ZstdFrame,
    /// After a gzip member or a zstd frame, which another may follow.
    BetweenFrames,
    End,
}

struct Lz4Frame {
    max_block_bytes: usize,
    block_checksums: bool,
    content_bytes: Option<u64>,
    content_hash: Option<XxHash32>,
}

/// Reads the decompressed form of a batch's records, in the manner of `BufRead`.
pub struct Decoder<'a> {
    compression: Compression,
    input: &'a [u8],
    stage: DecodeStage,
    state: DecoderState,
    /// The part of the window that is yet to be consumed.
    start: usize,
    end: usize,
    total_bytes: usize,
    max_bytes: usize,
}

impl<'a> Decoder<'a> {
    pub fn new(compression: Compression, input: &'a [u8]) -> Self {
        Self {
            compression,
            input,
            stage: DecodeStage::Start,
            state: CACHED_STATE.take(),
            start: 0,
            end: 0,
            total_bytes: 0,
            max_bytes: MAX_DECOMPRESSED_BYTES,
        }
    }

    /// Lowers the decompressed size at which the decoder fails with [`CodecError::TooLarge`].
    pub fn limit(&mut self, max_bytes: usize) {
        self.max_bytes = max_bytes;
    }

    /// The next bytes, or none once the input has ended properly.
    #[inline]
    pub fn fill(&mut self) -> Result<&[u8], CodecError> {
        if self.start == self.end {
            self.refill()?;
        }
        Ok(&self.state.window[self.start..self.end])
    }

    #[inline]
    pub fn consume(&mut self, count: usize) {
        self.start += count;
    }

    fn refill(&mut self) -> Result<(), CodecError> {
        (self.start, self.end) = (0, 0);
        while self.end == 0 && !matches!(self.stage, DecodeStage::End) {
            let produced = self.step();
            self.total_bytes += produced.unwrap_or(0);
            if self.total_bytes > self.max_bytes {
                return Err(CodecError::TooLarge);
            }
            self.end = produced.ok_or(CodecError::Corrupt(self.compression))?;
        }
        Ok(())
    }

    /// Advances through the input. Returns the bytes put in the window, or `None` if the input is corrupt.
    fn step(&mut self) -> Option<usize> {
        match self.stage {
            DecodeStage::BetweenFrames if self.input.is_empty() => self.enter(DecodeStage::End),
            DecodeStage::Start | DecodeStage::BetweenFrames => match self.compression {
                Compression::None => self.enter(DecodeStage::Plain),
                Compression::Gzip => self.open_gzip(),
                Compression::Snappy => self.open_snappy(),
                Compression::Lz4 => self.open_lz4(),
                Compression::Zstd => self.open_zstd(),
            },
            DecodeStage::Plain | DecodeStage::XerialBlocks if self.input.is_empty() => {
                self.enter(DecodeStage::End)
            }
            DecodeStage::Plain => {
                let piece = self.take(self.input.len().min(WINDOW_BYTES))?;
                DecoderState::window(&mut self.state.window, piece.len()).copy_from_slice(piece);
                Some(piece.len())
            }
            DecodeStage::GzipMember(_) => self.inflate(),
            DecodeStage::XerialBlocks => {
                let length = u32::from_be_bytes(self.take_array()?);
                let block = self.take(length as usize)?;
                self.snappy_block(block)
            }
            DecodeStage::Lz4Blocks(_) => self.lz4_block(),
            DecodeStage::ZstdFrame => self.zstd_window(),
            DecodeStage::End => Some(0),
        }
    }

    fn enter(&mut self, stage: DecodeStage) -> Option<usize> {
        self.stage = stage;
        Some(0)
    }

    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.input.split_off(..count)
    }

    fn take_array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    fn open_gzip(&mut self) -> Option<usize> {
        const HEADER_CHECKSUM: u8 = 2;
        const EXTRA: u8 = 4;
        const NAME: u8 = 8;
        const COMMENT: u8 = 16;
        let member = self.input;
        let [0x1f, 0x8b, 8, flags @ 0..32, ..] = self.take_array::<10>()? else {
            return None;
        };
        if flags & EXTRA != 0 {
            let length = u16::from_le_bytes(self.take_array()?);
            self.take(length.into())?;
        }
        for text in [NAME, COMMENT] {
            if flags & text != 0 {
                self.take(self.input.iter().position(|&byte| byte == 0)? + 1)?;
            }
        }
        if flags & HEADER_CHECKSUM != 0 {
            let mut crc = Crc::new();
            crc.update(&member[..member.len() - self.input.len()]);
            if u16::from_le_bytes(self.take_array()?) != crc.sum() as u16 {
                return None;
            }
        }
        let inflate = &mut self.state.inflate;
        inflate
            .get_or_insert_with(|| Decompress::new(false))
            .reset(false);
        self.enter(DecodeStage::GzipMember(Crc::new()))
    }

    fn inflate(&mut self) -> Option<usize> {
        let (DecodeStage::GzipMember(crc), Some(inflate)) =
            (&mut self.stage, &mut self.state.inflate)
        else {
            return None;
        };
        let window = DecoderState::window(&mut self.state.window, WINDOW_BYTES);
        let (read_before, written_before) = (inflate.total_in(), inflate.total_out());
        let status = inflate
            .decompress(self.input, window, FlushDecompress::None)
            .ok()?;
        let read = (inflate.total_in() - read_before) as usize;
        let written = (inflate.total_out() - written_before) as usize;
        self.input = &self.input[read..];
        crc.update(&window[..written]);
        if status != Status::StreamEnd {
            return (read + written > 0).then_some(written);
        }
        let trailer = u64::from(crc.sum()) | u64::from(crc.amount()) << 32;
        self.stage = DecodeStage::BetweenFrames;
        (u64::from_le_bytes(self.take_array()?) == trailer).then_some(written)
    }

    fn open_snappy(&mut self) -> Option<usize> {
        if self.input.starts_with(XERIAL_MAGIC) {
            self.take(XERIAL_MAGIC.len() + 8)?;
            return self.enter(DecodeStage::XerialBlocks);
        }
        self.stage = DecodeStage::End;
        self.snappy_block(self.input)
    }

    fn snappy_block(&mut self, block: &[u8]) -> Option<usize> {
        let claimed_bytes = snap::raw::decompress_len(block).ok()?;
        if claimed_bytes > block.len() * SNAPPY_MAX_RATIO {
            return None;
        }
        if claimed_bytes > self.max_bytes {
            // `refill` fails on this size before it reads the window.
            return Some(claimed_bytes);
        }
        let window = DecoderState::window(&mut self.state.window, claimed_bytes);
        snap::raw::Decoder::new().decompress(block, window).ok()
    }

    fn open_lz4(&mut self) -> Option<usize> {
        const BLOCK_CHECKSUMS: u8 = 16;
        const CONTENT_SIZE: u8 = 8;
        const CONTENT_CHECKSUM: u8 = 4;
        // Version 1 with independent blocks and no dictionary: Java's consumer reads nothing else.
        const REQUIRED: u8 = 0b0110_0000;
        if self.take_array()? != LZ4_MAGIC {
            return None;
        }
        let descriptor = self.input;
        let [flags, block_size @ (0x40 | 0x50 | 0x60 | 0x70)] = self.take_array()? else {
            return None;
        };
        if flags & !(BLOCK_CHECKSUMS | CONTENT_SIZE | CONTENT_CHECKSUM) != REQUIRED {
            return None;
        }
        let content_bytes = match flags & CONTENT_SIZE {
            0 => None,
            _ => Some(u64::from_le_bytes(self.take_array()?)),
        };
        let descriptor = &descriptor[..descriptor.len() - self.input.len()];
        if self.take_array()? != [lz4_descriptor_checksum(descriptor)] {
            return None;
        }
        self.enter(DecodeStage::Lz4Blocks(Lz4Frame {
            max_block_bytes: 1 << (8 + 2 * (block_size >> 4)),
            block_checksums: flags & BLOCK_CHECKSUMS != 0,
            // The reference decoder takes a size of 0 to mean unknown.
            content_bytes: content_bytes.filter(|&bytes| bytes > 0),
            content_hash: (flags & CONTENT_CHECKSUM != 0).then(|| XxHash32::with_seed(0)),
        }))
    }

    fn lz4_block(&mut self) -> Option<usize> {
        let word = u32::from_le_bytes(self.take_array()?);
        let block = self.take((word & !LZ4_STORED) as usize)?;
        let DecodeStage::Lz4Blocks(frame) = &mut self.stage else {
            return None;
        };
        if block.is_empty() {
            let checksum = frame
                .content_hash
                .as_ref()
                .map(|h| h.finish_32().to_le_bytes());
            let is_valid = self.input == checksum.as_ref().map_or(&[][..], |bytes| bytes)
                && frame
                    .content_bytes
                    .is_none_or(|n| n == self.total_bytes as u64);
            self.stage = DecodeStage::End;
            return is_valid.then_some(0);
        }
        if block.len() > frame.max_block_bytes
            || frame.block_checksums
                && self.input.split_off(..4)? != XxHash32::oneshot(0, block).to_le_bytes()
        {
            return None;
        }
        let capacity_bytes = frame.max_block_bytes.min(block.len() * LZ4_MAX_RATIO);
        let window = DecoderState::window(&mut self.state.window, capacity_bytes);
        let written = if word & LZ4_STORED == 0 {
            let written =
                lz4::block::decompress_to_buffer(block, Some(capacity_bytes as i32), window)
                    .ok()?;
            // The check costs more than decompressing, and most text has no such run.
            if LZ4_ZERO_MATCH.find(&window[..written]).is_some() {
                check_lz4_offsets(block)?;
            }
            written
        } else {
            window[..block.len()].copy_from_slice(block);
            block.len()
        };
        if let Some(hash) = &mut frame.content_hash {
            hash.write(&window[..written]);
        }
        Some(written)
    }

    fn open_zstd(&mut self) -> Option<usize> {
        let context = self.state.zstd.get_or_insert_with(DCtx::create);
        context.reset(ResetDirective::SessionOnly).ok()?;
        context
            .set_parameter(DParameter::WindowLogMax(ZSTD_MAX_HISTORY_LOG))
            .ok()?;
        if !zstd_asks_for_long_history(self.input) {
            // Most batches fit, and one step avoids the copy out of the stream's history.
            if matches!(self.stage, DecodeStage::Start)
                && self.input.len() <= ZSTD_ONE_STEP_BYTES / 2
                && find_frame_compressed_size(self.input) == Ok(self.input.len())
            {
                let window = DecoderState::window(&mut self.state.window, ZSTD_ONE_STEP_BYTES);
                if let Ok(written) = context.decompress(window, self.input) {
                    self.stage = DecodeStage::End;
                    return Some(written);
                }
                context.reset(ResetDirective::SessionOnly).ok()?;
            }
            return self.enter(DecodeStage::ZstdFrame);
        }
        // Levels above 19 ask for up to 128 MiB of history however little they hold. Decoded in one
        // step, a frame needs only room for its contents.
        let capacity_bytes = (self.input.len() * SNAPPY_MAX_RATIO)
            .clamp(1 << ZSTD_MAX_HISTORY_LOG, MAX_DECOMPRESSED_BYTES);
        self.stage = DecodeStage::End;
        let window = DecoderState::window(&mut self.state.window, capacity_bytes);
        context.decompress(window, self.input).ok()
    }

    fn zstd_window(&mut self) -> Option<usize> {
        let context = self.state.zstd.as_mut()?;
        let mut input = InBuffer::around(self.input);
        let mut output =
            OutBuffer::around(DecoderState::window(&mut self.state.window, WINDOW_BYTES));
        let more = context.decompress_stream(&mut output, &mut input).ok()?;
        self.input = &self.input[input.pos()..];
        if more == 0 {
            self.stage = DecodeStage::BetweenFrames;
        }
        (input.pos() + output.pos() > 0).then_some(output.pos())
    }
}

impl Drop for Decoder<'_> {
    fn drop(&mut self) {
        if self.state.window.len() > KEPT_WINDOW_BYTES {
            self.state.window = Vec::new();
        }
        CACHED_STATE.set(std::mem::take(&mut self.state));
    }
}

/// The format forbids a match at offset 0. liblz4 fills it with zeros, but other decoders refuse it,
/// so such a block would stall consumers that use them.
fn check_lz4_offsets(mut block: &[u8]) -> Option<()> {
    fn length(nibble: u8, block: &mut &[u8]) -> Option<usize> {
        let mut length = usize::from(nibble);
        let mut continues = nibble == 15;
        while continues {
            let byte = *block.split_off_first()?;
            length += usize::from(byte);
            continues = byte == 255;
        }
        Some(length)
    }
    loop {
        let token = *block.split_off_first()?;
        let literal_bytes = length(token >> 4, &mut block)?;
        block = match block.get(literal_bytes..)? {
            [] => return Some(()),
            [_] | [0, 0, ..] => return None,
            [_, _, rest @ ..] => rest,
        };
        length(token & 15, &mut block)?;
    }
}

fn zstd_asks_for_long_history(frame: &[u8]) -> bool {
    const SINGLE_SEGMENT: u8 = 1 << 5;
    match *frame {
        // The history is then as long as the contents.
        [0x28, 0xb5, 0x2f, 0xfd, flags, ..] if flags & SINGLE_SEGMENT != 0 => matches!(
            zstd::zstd_safe::get_frame_content_size(frame),
            Ok(Some(bytes)) if bytes > 1 << ZSTD_MAX_HISTORY_LOG
        ),
        // Five bits of exponent, counted from 1 KiB, and three of mantissa.
        [0x28, 0xb5, 0x2f, 0xfd, _, window, ..] => {
            u32::from(window) > (ZSTD_MAX_HISTORY_LOG - 10) << 3
        }
        _ => false,
    }
}

/// Appends the decompressed form of `input` to `out`.
pub fn decompress(
    compression: Compression,
    input: &[u8],
    out: &mut Vec<u8>,
) -> Result<(), CodecError> {
    let mut decoder = Decoder::new(compression, input);
    while let window @ [_, ..] = decoder.fill()? {
        out.extend_from_slice(window);
        let taken = window.len();
        decoder.consume(taken);
    }
    Ok(())
}
