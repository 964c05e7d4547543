//! Our framings against each library's own, and against decompression bombs.

use std::io::{Read, Write};

use lz4_flex::frame::{BlockMode, BlockSize, FrameDecoder, FrameEncoder, FrameInfo};

use super::*;

/// Text that compresses, with a stretch that does not.
fn sample(size_bytes: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut bytes = b"a line of text\n".repeat(size_bytes / 15 + 1);
    bytes.truncate(size_bytes);
    rng.fill(&mut bytes[size_bytes / 2..]);
    bytes
}

fn compress(compression: Compression, plain: &[u8]) -> Vec<u8> {
    let mut encoder = Encoder::new(compression, Vec::new());
    encoder.write(plain);
    encoder.finish()
}

fn plain(compression: Compression, input: &[u8]) -> Result<Vec<u8>, CodecError> {
    let mut out = Vec::new();
    decompress(compression, input, &mut out).map(|()| out)
}

fn read_all(mut reader: impl Read) -> Vec<u8> {
    let mut out = Vec::new();
    reader.read_to_end(&mut out).unwrap();
    out
}

fn lz4_frame(info: FrameInfo, plain: &[u8]) -> Vec<u8> {
    let mut encoder = FrameEncoder::with_frame_info(info, Vec::new());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

/// A frame that does not state its size, as Java's are.
fn zstd_stream(history_log: u32, plain: &[u8]) -> Vec<u8> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(history_log).unwrap();
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_codec_round_trips_at_the_edges_of_a_window() {
    for size_bytes in [0, 1, 65_535, 65_536, 65_537, 400_000] {
        let sample = sample(size_bytes);
        for compression in Compression::ALL {
            let compressed = compress(compression, &sample);
            assert!(
                plain(compression, &compressed).unwrap() == sample,
                "{compression} {size_bytes}"
            );
        }
    }
}

#[test]
fn the_libraries_read_our_frames() {
    let sample = sample(300_000);
    let [gzip, lz4, zstd] =
        [Compression::Gzip, Compression::Lz4, Compression::Zstd].map(|c| compress(c, &sample));
    assert!(read_all(flate2::read::GzDecoder::new(&gzip[..])) == sample);
    assert!(read_all(FrameDecoder::new(&lz4[..])) == sample);
    assert!(zstd::decode_all(&zstd[..]).unwrap() == sample);
}

#[test]
fn gzip_may_have_optional_fields_and_several_members() {
    let builder = flate2::GzBuilder::new()
        .filename("name")
        .comment("comment")
        .extra([1, 0, 2]);
    let mut encoder = builder.write(Vec::new(), Default::default());
    encoder.write_all(b"one ").unwrap();
    let members = [
        encoder.finish().unwrap(),
        compress(Compression::Gzip, b"two"),
    ]
    .concat();
    assert_eq!(plain(Compression::Gzip, &members).unwrap(), b"one two");
}

#[test]
fn snappy_may_be_one_raw_block_however_dense() {
    for sample in [sample(200_000), vec![0; 1 << 20]] {
        let raw = snap::raw::Encoder::new().compress_vec(&sample).unwrap();
        assert!(plain(Compression::Snappy, &raw).unwrap() == sample);
    }
}

#[test]
fn lz4_may_have_checksums_a_size_and_large_blocks_but_not_linked_ones() {
    let sample = [sample(300_000), vec![0; 4 << 20]].concat();
    let full = FrameInfo::new()
        .block_size(BlockSize::Max4MB)
        .block_checksums(true)
        .content_checksum(true)
        .content_size(Some(sample.len() as u64));
    let mut frame = lz4_frame(full, &sample);
    assert!(plain(Compression::Lz4, &frame).unwrap() == sample);
    *frame.last_mut().unwrap() ^= 1;
    assert!(plain(Compression::Lz4, &frame).is_err());
    let linked = lz4_frame(FrameInfo::new().block_mode(BlockMode::Linked), b"text");
    assert!(plain(Compression::Lz4, &linked).is_err());
}

#[test]
fn an_lz4_match_must_have_an_offset() {
    // liblz4 has other code for short and long matches, and for those near the end of a block.
    let shapes = (0..15).flat_map(|extra| [12, 40, 200, 260].map(|after| (extra, after)));
    for ((extra, after), before) in shapes.flat_map(|it| [1, 14, 100].map(|before| (it, before))) {
        let sequence = |literal_bytes: usize, extra: u8| {
            let mut bytes = vec![(literal_bytes.min(15) as u8) << 4 | extra];
            bytes.extend(literal_bytes.checked_sub(15).map(|rest| rest as u8));
            [bytes, vec![b'a'; literal_bytes]].concat()
        };
        let decode = |offset: u8, more: &[u8]| {
            let first = sequence(before, if more.is_empty() { extra } else { 15 });
            let block = [&first[..], &[offset, 0], more, &sequence(after, 0)].concat();
            let empty = compress(Compression::Lz4, b"");
            let (header, end) = empty.split_at(empty.len() - 4);
            let frame = [header, &(block.len() as u32).to_le_bytes(), &block, end].concat();
            plain(Compression::Lz4, &frame)
        };
        let length = before + 4 + usize::from(extra) + after;
        assert_eq!(decode(1, &[]).unwrap(), vec![b'a'; length]);
        assert!(decode(1, &[extra * 17]).is_ok());
        assert!(decode(0, &[]).is_err() && decode(0, &[extra * 17]).is_err());
    }
}

#[test]
fn zstd_may_ask_for_a_long_history_only_if_it_holds_little() {
    let sample = sample(300_000);
    assert!(plain(Compression::Zstd, &zstd_stream(27, &sample)).unwrap() == sample);
    let large = vec![0; 9 << 20];
    assert!(plain(Compression::Zstd, &zstd_stream(23, &large)).unwrap() == large);
    assert!(plain(Compression::Zstd, &zstd_stream(27, &large)).is_err());
}

#[test]
fn cut_or_padded_input_is_corrupt_and_leaves_the_cached_state_usable() {
    let sample = sample(600);
    for compression in &Compression::ALL[1..] {
        let whole = compress(*compression, &sample);
        for cut in 0..whole.len() {
            // Java's snappy framing has no end mark, so its bare header is an empty stream.
            let read = plain(*compression, &whole[..cut]);
            assert!(read.is_err() || *compression == Compression::Snappy && cut == 16);
        }
        let padded = [&whole[..], b"!"].concat();
        assert_eq!(
            plain(*compression, &padded),
            Err(CodecError::Corrupt(*compression))
        );
        assert_eq!(plain(*compression, &whole).unwrap(), sample);
    }
}

#[test]
fn a_claimed_snappy_length_reserves_nothing() {
    let used = allocation_counter::measure(|| {
        assert!(plain(Compression::Snappy, &[0xff, 0xff, 0xff, 0x30, 0, 0]).is_err());
    });
    assert_eq!(used.bytes_total, 0);
}

#[test]
fn a_bomb_stops_at_the_cap_within_a_small_window() {
    let zeros = vec![0; 1 << 20];
    for compression in [Compression::Gzip, Compression::Zstd] {
        let bomb = compress(compression, &zeros).repeat((MAX_DECOMPRESSED_BYTES >> 20) + 1);
        let used = allocation_counter::measure(|| {
            let mut decoder = Decoder::new(compression, &bomb);
            let mut last = Ok(0);
            while let Ok(taken) = last {
                decoder.consume(taken);
                last = decoder.fill().map(<[u8]>::len);
                assert_ne!(last, Ok(0));
            }
            assert_eq!(last, Err(CodecError::TooLarge));
        });
        assert!(used.bytes_max < 256 << 10, "{compression}: {used:?}");
    }
}
