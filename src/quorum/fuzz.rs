//! Fuzzes the metadata file: its frames, the events in them, and the image that those add up to.

use std::fs;
use std::sync::LazyLock;

use openraft::EntryPayload;
use tempfile::NamedTempFile;

use super::format::JournalEvent;
use super::journal::{
    FILE_HEADER_BYTES, FRAME_HEADER_BYTES, Journal, JournalFrame, checksum, whole_file,
};
use super::store::RaftStore;
use crate::fuzz_input::{Target, byte};
use crate::metadata::ClusterImage;

static EMPTY: LazyLock<ClusterImage> = LazyLock::new(|| ClusterImage::empty(Default::default()));

/// A byte that says whether to fix the checksums, and then the file up to its trailing zeros.
pub const METADATA: Target = Target {
    run,
    seeds,
    max_heap_bytes: 8 << 20,
};

fn run(mut input: &[u8]) -> bool {
    let fixes_checksums = byte(&mut input) != 0;
    let mut bytes = [input, &[0; 4 * FRAME_HEADER_BYTES]].concat();
    if fixes_checksums {
        fix_checksums(&mut bytes);
    }
    let file = file_of(&bytes);
    let Ok(store) = RaftStore::open(file.path(), EMPTY.clone()) else {
        assert!(fs::read(file.path()).unwrap() == bytes, "it was changed");
        return false;
    };
    let (restored, mut image) = (store.image().to_records(), EMPTY.clone());
    for frame in frames_of(&file) {
        let event = JournalEvent::from_frame(&frame).unwrap();
        let written = event.to_frame();
        assert_eq!(
            JournalEvent::from_frame(&written).unwrap().to_frame(),
            written
        );
        let change = match event {
            JournalEvent::Snapshot(_, change) => {
                image = EMPTY.clone();
                change
            }
            JournalEvent::Entry(entry) => match entry.payload {
                EntryPayload::Normal(change) => change,
                _ => continue,
            },
            _ => continue,
        };
        change.0.iter().for_each(|record| drop(image.apply(record)));
    }
    // A snapshot must rebuild the same image as the entries that it replaces.
    for records in [restored, image.to_records()] {
        let mut rebuilt = EMPTY.clone();
        (records.iter()).for_each(|record| rebuilt.apply(record).unwrap());
        assert_eq!(rebuilt.to_records(), records);
    }
    true
}

/// On tmpfs where possible, since every open fsyncs.
fn file_of(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new_in("/dev/shm").or_else(|_| NamedTempFile::new());
    let file = file.unwrap();
    fs::write(file.path(), bytes).unwrap();
    file
}

fn frames_of(file: &NamedTempFile) -> Vec<JournalFrame> {
    let mut frames = Vec::new();
    let opened = Journal::open(file.path(), |frame| {
        frames.push(frame);
        Ok(())
    });
    opened.expect("a file that has been opened opens again");
    frames
}

fn fix_checksums(bytes: &mut [u8]) {
    let mut at = FILE_HEADER_BYTES;
    while let Some(&length) = bytes.get(at + 4..).and_then(<[u8]>::first_chunk)
        && let end = at + FRAME_HEADER_BYTES + u32::from_le_bytes(length) as usize
        && let Some(checked) = bytes.get(at + 4..end)
        && checked.iter().any(|&byte| byte != 0)
    {
        let sum = checksum(at as u64, checked);
        bytes[at..at + 4].copy_from_slice(&sum.to_le_bytes());
        at = end;
    }
}

/// The file that the tests of format 1 write, and each of its frames alone.
fn seeds() -> Vec<Vec<u8>> {
    let hex = include_str!("tests/format-1.hex").replace('\n', "");
    let pair = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    let fixture: Vec<_> = (0..hex.len()).step_by(2).map(pair).collect();
    let frames = frames_of(&file_of(&[&fixture[..], &[0; 64]].concat()));
    let mut seeds = vec![[&[0], &fixture[..]].concat(), [&[1], &fixture[..]].concat()];
    for frame in frames {
        let (bytes, end) = whole_file(&[frame]);
        seeds.push([&[1], &bytes[..end as usize]].concat());
    }
    seeds
}
