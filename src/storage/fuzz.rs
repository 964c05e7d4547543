//! Fuzzes recovery: the input describes mutations of a valid log's files, and the result is opened.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use futures_lite::future::block_on;
use uuid::Uuid;

use super::folder::read_file;
use super::sim::SimDisk;
use super::snapshot::{
    PREFIX_BYTES, RESUME_VERSION, SNAPSHOT_VERSION, encode_checksummed, parse_snapshot,
};
use super::transactions::AbortedTxn;
use super::{Checkpoint, Log, LogError, checkpoint, truncation};
use crate::config::TopicConfig;
use crate::fuzz_input::{byte, piece, pieces};
use crate::protocol::batch::{
    BatchBuilder, BatchHeader, Batches, Compression, HEADER_BYTES, Marker, ValidBatch,
};
use crate::protocol::crc::crc32c;
use crate::protocol::{LeaderEpoch, Offset, ProducerId, TopicId};
use crate::runtime::{Disk, DiskFile, OpenMode};

const DIR: &str = "/t-0";
const NOW_MS: i64 = 1_700_000_000_000;
/// The files that can be rebuilt from the segments.
const DERIVED: [&str; 6] = [
    ".index",
    ".timeindex",
    ".txnindex",
    ".snapshot",
    ".resume",
    "leader-epoch-checkpoint",
];
/// The flag for recomputing the checksums of mutated files.
const FORGE: u8 = 4;

type Files = BTreeMap<String, Vec<u8>>;

/// A folder as a broker left it.
struct Original {
    files: Files,
    checkpoint: Checkpoint,
    served: Served,
}

/// What a `read_committed` consumer receives.
#[derive(Debug, Default, PartialEq)]
struct Served {
    batches: BTreeMap<Offset, Vec<u8>>,
    aborted: BTreeMap<Offset, AbortedTxn>,
}

static ORIGINALS: LazyLock<[Original; 4]> = LazyLock::new(|| {
    [(false, false), (false, true), (true, false), (true, true)]
        .map(|(has_maintenance, is_closed)| block_on(original(has_maintenance, is_closed)))
});

async fn open(disk: &SimDisk, checkpoint: Checkpoint) -> Result<Log<SimDisk>, LogError> {
    static CONFIG: LazyLock<Arc<TopicConfig>> = LazyLock::new(|| {
        let mut config = TopicConfig::default();
        (config.segment_bytes, config.index_interval_bytes) = (500, 100);
        (config.cleanup_policy.compact, config.retention_bytes) = (true, 600);
        Arc::new(config)
    });
    let (topic, config) = (TopicId(Uuid::from_u128(7)), CONFIG.clone());
    Log::open(disk.clone(), DIR.into(), topic, config, checkpoint, NOW_MS).await
}

fn batch(round: u8, producer: Option<(i64, i32)>) -> ValidBatch {
    let mut builder = BatchBuilder::new(Compression::None);
    if let Some((id, sequence)) = producer {
        builder.set_producer(ProducerId(id), 0, sequence);
        if id == 2 {
            builder.set_transactional();
        }
    }
    for key in [round, round % 2] {
        builder.push(NOW_MS + i64::from(round), Some(&[key]), Some(b"v"), &[]);
    }
    builder.finish_valid()
}

/// Plain, idempotent and transactional batches, in a leader epoch of their own.
async fn write_round(log: &Log<SimDisk>, round: u8) {
    let marker = Marker {
        producer_id: ProducerId(2),
        producer_epoch: 0,
        coordinator_epoch: 1,
        commit: round % 2 == 1,
        bumps_epoch: false,
    };
    let of = |id| batch(round, Some((id, 2 * i32::from(round))));
    let batches = vec![of(2), batch(round, None), of(1), marker.to_batch(NOW_MS)];
    for result in log.append(batches, LeaderEpoch(round.into()), NOW_MS).await {
        result.unwrap();
    }
}

async fn original(has_maintenance: bool, is_closed: bool) -> Original {
    let disk = SimDisk::new(0);
    let log = open(&disk, Checkpoint::default()).await.unwrap();
    for round in 0..4 {
        write_round(&log, round).await;
    }
    log.flush().await.unwrap();
    log.flush_rolled().await.unwrap();
    if has_maintenance {
        let end = log.log_end();
        write_round(&log, 4).await;
        log.truncate(end, NOW_MS).await.unwrap();
        log.compact(end, 1 << 16, NOW_MS, async |_| {})
            .await
            .unwrap();
        log.delete_before(Offset(3)).await.unwrap();
    }
    for round in 4..6 {
        write_round(&log, round).await;
    }
    let served = serve(&log).await.unwrap();
    if is_closed {
        log.close().await.unwrap();
    }
    Original {
        files: files(&disk).await,
        checkpoint: checkpoint_of(&log, is_closed),
        served,
    }
}

fn checkpoint_of(log: &Log<SimDisk>, clean_shutdown: bool) -> Checkpoint {
    Checkpoint {
        clean_shutdown,
        recovery_point: log.recovery_point(),
        log_start: log.log_start(),
    }
}

async fn files(disk: &SimDisk) -> Files {
    let mut files = Files::new();
    for entry in disk.list_dir(Path::new(DIR)).await.unwrap() {
        let bytes = read_file(disk, &Path::new(DIR).join(&entry.name)).await;
        files.insert(entry.name, bytes.unwrap().unwrap().into());
    }
    files
}

async fn disk_with(files: &Files) -> SimDisk {
    let disk = SimDisk::new(0);
    disk.create_dir(Path::new(DIR)).await.unwrap();
    for (name, bytes) in files {
        let path = Path::new(DIR).join(name);
        let file = disk.open(&path, OpenMode::Replace).await.unwrap();
        file.write_at(0, vec![bytes.clone().into()]).await.unwrap();
        file.sync_data().await.unwrap();
    }
    for dir in ["/", DIR] {
        disk.sync_dir(Path::new(dir)).await.unwrap();
    }
    disk
}

/// Reads as a consumer does. `None` if the log reports damage, or a consumer would detect some.
async fn serve(log: &Log<SimDisk>) -> Option<Served> {
    let (mut served, mut next) = (Served::default(), log.log_start());
    while next < log.log_end() {
        let read = log.read_committed(next..log.log_end(), 200, true).await;
        let (range, aborted) = read.ok()??;
        let bytes = range.file.read_at(range.position, range.length).await;
        let (bytes, asked) = (bytes.unwrap(), next);
        for batch in Batches::new(&bytes) {
            let batch = batch.ok().filter(|it| it.verify_checksum().is_ok())?;
            let last = batch.header.last_offset();
            served.batches.insert(last, batch.bytes().to_vec());
            next = Offset(last.0.checked_add(1)?);
        }
        (served.aborted).extend(aborted.into_iter().map(|it| (it.last_offset, it)));
        (next > asked).then_some(())?;
    }
    Some(served)
}

/// Each mutation is a file's index, a kind, a position and some bytes. Returns the changed names.
fn mutate(files: &mut Files, mut input: &[u8]) -> Vec<String> {
    let mut mutated = Vec::new();
    while !input.is_empty() && !files.is_empty() {
        let number = usize::from(byte(&mut input)) % files.len();
        let (name, bytes) = files.iter_mut().nth(number).unwrap();
        let (name, kind) = (name.clone(), byte(&mut input));
        let position = u16::from_le_bytes([byte(&mut input), byte(&mut input)]);
        let (at, new) = (usize::from(position) % (bytes.len() + 1), piece(&mut input));
        let end = bytes.len().min(at + new.len());
        match kind % 8 {
            0 => drop(files.remove(&name)),
            1 => bytes.truncate(at),
            2 => drop(bytes.splice(at..at, new.iter().copied())),
            3 => drop(bytes.drain(at..end)),
            4 => {
                let (bytes, suffix) = (bytes.clone(), String::from_utf8_lossy(new));
                let copy = match name.as_str() {
                    "log-cut" => "log-cut.pending".to_owned(),
                    _ => format!("{:020}.{}", position % 64, suffix.replace('/', "")),
                };
                files.insert(copy.clone(), bytes);
                mutated.push(copy);
            }
            _ => drop(bytes.splice(at..end, new.iter().copied())),
        }
        mutated.push(name);
    }
    mutated
}

fn forge(name: &str, bytes: &mut Vec<u8>) {
    if name.ends_with(".log") {
        let mut rest = &mut bytes[..];
        while let Ok(mut header) = BatchHeader::parse(rest)
            && let Some(batch) = rest.split_off_mut(..header.size_bytes())
        {
            header.seal(&batch[HEADER_BYTES..]);
            batch[..HEADER_BYTES].copy_from_slice(&header.encode());
        }
    } else if name == "log-bounds" {
        if let Some(at) = bytes.windows(5).position(|window| window == b"crc: ") {
            bytes.truncate(at);
            bytes.extend(format!("crc: {}\n", crc32c(bytes)).bytes());
        }
    } else if name.ends_with(".resume") || name.starts_with("log-cut") {
        let version = match name.ends_with(".resume") {
            true => RESUME_VERSION,
            false => truncation::VERSION,
        };
        let body = bytes.split_off(bytes.len().min(PREFIX_BYTES));
        *bytes = encode_checksummed(version, |out| out.extend(body));
    }
}

/// A byte that chooses the log and whether checksums are forged, and then the mutations.
pub fn recover(input: &[u8]) -> bool {
    block_on(try_to_recover(input))
}

async fn try_to_recover(mut input: &[u8]) -> bool {
    let flags = byte(&mut input);
    let original = &ORIGINALS[usize::from(flags) % ORIGINALS.len()];
    let mut folder = original.files.clone();
    let mutated = mutate(&mut folder, input);
    let is_copy = |name: &String| !original.files.contains_key(name);
    let is_forged = flags & FORGE != 0 || mutated.iter().any(is_copy);
    if flags & FORGE != 0 {
        let mutated = folder.iter_mut().filter(|(name, _)| mutated.contains(name));
        mutated.for_each(|(name, bytes)| forge(name, bytes));
    }
    let is_derived = |name: &String| DERIVED.iter().any(|suffix| name.ends_with(suffix));
    let is_harmless = !is_forged && mutated.iter().all(is_derived);

    let disk = disk_with(&folder).await;
    let log = match open(&disk, original.checkpoint).await {
        Ok(log) => log,
        Err(error) => {
            assert!(!is_harmless, "{error}");
            let left = files(&disk).await;
            let mut segments = folder.iter().filter(|(name, _)| name.ends_with(".log"));
            assert!(is_forged || segments.all(|(name, bytes)| left.get(name) == Some(bytes)));
            return false;
        }
    };
    let end = log.log_end();
    assert!(log.log_start() <= end && log.last_stable_offset(end) <= end);
    assert!(is_forged || end >= original.checkpoint.recovery_point);
    let served = serve(&log).await;
    assert!(!is_harmless || served.as_ref() == Some(&original.served));
    let _ = log.offset_for_time(NOW_MS + 2, end).await;
    let _ = log.largest_timestamp(end).await;

    // Whatever the log flushes from here on must survive a power cut.
    let batches = vec![batch(9, None), batch(6, Some((1, 12)))];
    let appended = log.append(batches, LeaderEpoch(i32::MAX), NOW_MS).await;
    assert_eq!(appended[0].as_ref().unwrap().base_offset, end);
    if flags & 8 != 0 {
        let _ = log.compact(end, 1 << 16, NOW_MS, async |_| {}).await;
        let _ = log.apply_retention(end, NOW_MS).await;
    } else if !is_forged {
        log.flush().await.unwrap();
        let (checkpoint, end) = (checkpoint_of(&log, false), log.log_end());
        drop(log);
        disk.cut_power();
        let reopened = open(&disk, checkpoint).await.map(|log| log.log_end());
        assert!(reopened.map_or(!is_harmless, |found| found == end));
    }
    true
}

/// For each file of each log, a mutation that changes nothing.
pub fn mutation_seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (flags, original) in (0..).zip(ORIGINALS.iter()) {
        for (number, bytes) in (0..).zip(original.files.values()) {
            let at = bytes.len().min(6);
            let same = pieces([&bytes[at..bytes.len().min(at + 200)]]);
            for flags in [flags, flags | FORGE | 8] {
                seeds.push([&[flags, number, 7, at as u8, 0], &same[..]].concat());
            }
        }
    }
    seeds
}

/// A byte that says whether checksums are forged, a piece with a `.txnindex`, and a remote segment's
/// batches.
pub fn read_chunk(mut input: &[u8]) -> bool {
    let (flags, aborted) = (byte(&mut input), piece(&mut input));
    let aborted = aborted.chunks(AbortedTxn::BYTES).map(AbortedTxn::parse);
    let Some(aborted) = aborted.collect::<Option<Vec<_>>>() else {
        return false;
    };
    let (name, mut bytes) = ("chunk.log", input.to_vec());
    if flags & FORGE != 0 {
        forge(name, &mut bytes);
    }
    block_on(async {
        let disk = disk_with(&Files::from([(name.into(), bytes.clone())])).await;
        let path = Path::new(DIR).join(name);
        let file = disk.open(&path, OpenMode::Existing).await.unwrap();
        let topic = (TopicId(Uuid::from_u128(7)), Arc::default());
        let extent = (bytes.len() as u64, Offset(0)..Offset(1000));
        let Ok(log) = Log::of_chunk((disk, file, path), topic, extent, &aborted).await else {
            return false;
        };
        let _ = log.offset_for_time(NOW_MS + 2, log.log_end()).await;
        let _ = log.largest_timestamp(log.log_end()).await;
        serve(&log).await.is_some_and(|served| {
            let is_stored = |batch: &Vec<u8>| bytes.windows(batch.len()).any(|it| it == batch);
            assert!(served.batches.values().all(is_stored));
            assert!(served.aborted.values().all(|it| aborted.contains(it)));
            !served.batches.is_empty()
        })
    })
}

pub fn chunk_seeds() -> Vec<Vec<u8>> {
    let served = &ORIGINALS[0].served;
    let aborted = Vec::from_iter(served.aborted.values().flat_map(AbortedTxn::encode));
    let batches = Vec::from_iter(served.batches.values().take(8).flatten().copied());
    let seed = |flags| [&[flags], &pieces([&aborted[..]])[..], &batches].concat();
    vec![seed(0), seed(FORGE)]
}

/// The files that opening a log does not read: the broker's checkpoints, and Kafka's snapshots.
pub fn read_standalone_files(input: &[u8]) -> bool {
    let is_snapshot = parse_snapshot(&encode_checksummed(SNAPSHOT_VERSION, |out| {
        out.extend(input)
    }))
    .is_ok();
    let is_checkpoint = block_on(async {
        let disk = disk_with(&Files::from([("checkpoint".into(), input.into())])).await;
        let path = Path::new(DIR).join("checkpoint");
        let Ok(entries) = checkpoint::read(&disk, &path).await else {
            return false;
        };
        let written = checkpoint::write(&disk, &path, checkpoint::encode(entries.clone())).await;
        written.unwrap();
        assert_eq!(checkpoint::read(&disk, &path).await.unwrap(), entries);
        true
    });
    is_snapshot || is_checkpoint
}

pub fn standalone_file_seeds() -> Vec<Vec<u8>> {
    let files = ORIGINALS[1].files.iter();
    let snapshots = files.filter(|(name, _)| name.ends_with(".snapshot"));
    let bodies = snapshots.map(|(_, bytes)| bytes[PREFIX_BYTES..].to_vec());
    bodies.chain([b"0\n2\na 0 17\nb.c 3 12\n".into()]).collect()
}
