//! What survives `kill -9`, a power cut and a full disk.
//!
//! `HAYASE_TEST_ROUNDS` sets the number of crashes in each test.

use std::collections::VecDeque;
use std::fs;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use hayase::protocol::{ErrorCode, ProducerId};
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};

use crate::support::*;
use crate::volume::Volume;

const TOPIC: &str = "ledger";
const PARTITIONS: i32 = 3;
/// Only a bound: the fault comes long before.
const BATCHES_PER_ROUND: usize = 10_000;
const IN_FLIGHT: usize = 4;
const RECORDS_PER_BATCH: usize = 3;

fn rounds() -> usize {
    std::env::var("HAYASE_TEST_ROUNDS").map_or(4, |rounds| rounds.parse().unwrap())
}

fn new_producer_id(client: &mut Client) -> i64 {
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    let response = client.call(4, &request);
    assert_eq!(error_of(response.error_code), None);
    response.producer_id.0
}

/// An idempotent producer that, like a real one, sends again whatever was not acknowledged.
struct Producer {
    id: i64,
    partition: i32,
    /// The offset of each acknowledged batch.
    offsets: Vec<i64>,
    sent: usize,
    is_bulk: bool,
}

impl Producer {
    fn value(&self, sequence: usize) -> String {
        // Deferred, written at once, or too large for the journal: every way is interrupted.
        let padding = match sequence / RECORDS_PER_BATCH % 32 {
            number if self.is_bulk => [10, 20_000, 10, 90_000][number % 4],
            31 => 90_000,
            7 | 19 => 20_000,
            _ => 10,
        };
        format!("{} {sequence} {}", self.id, "x".repeat(padding))
    }

    fn batch(&self, number: usize) -> Bytes {
        let first = number * RECORDS_PER_BATCH;
        let values: Vec<_> = (first..first + RECORDS_PER_BATCH)
            .map(|s| self.value(s))
            .collect();
        edit_header(&batch(&values), |header| {
            header.producer_id = ProducerId(self.id);
            header.producer_epoch = 0;
            header.base_sequence = first as i32;
        })
    }

    /// Produces until `end` batches are acknowledged, or the broker fails.
    fn run(&mut self, address: SocketAddr, end: usize, acknowledged: &AtomicUsize) -> Option<()> {
        let mut client = Client::try_connect(address).ok()?;
        let mut in_flight = VecDeque::new();
        while self.offsets.len() < end {
            let next = self.offsets.len() + in_flight.len();
            if in_flight.len() < IN_FLIGHT && next < end {
                self.sent = self.sent.max(next + 1);
                let request = produce_request(TOPIC, self.partition, self.batch(next));
                in_flight.push_back(client.try_send(9, &request).ok()?);
                continue;
            }
            let response = client
                .try_receive::<ProduceRequest>(9, in_flight.pop_front()?)
                .ok()?;
            let answer = &response.responses[0].partition_responses[0];
            match error_of(answer.error_code) {
                None => self.offsets.push(answer.base_offset),
                Some(ErrorCode::KafkaStorageError) => return None,
                Some(code) => panic!("batch {} was refused: {code}", self.offsets.len()),
            }
            acknowledged.fetch_add(1, Relaxed);
        }
        Some(())
    }
}

struct Load(Vec<Producer>);

impl Load {
    /// Two producers for each partition.
    fn new(broker: &Broker) -> Self {
        let mut client = broker.client();
        let producer = |number| Producer {
            id: new_producer_id(&mut client),
            partition: number % PARTITIONS,
            offsets: Vec::new(),
            sent: 0,
            is_bulk: false,
        };
        Self((0..2 * PARTITIONS).map(producer).collect())
    }

    /// Calls `fault` while every producer is busy.
    fn interrupt(&mut self, address: SocketAddr, fault: impl FnOnce()) {
        let acknowledged = &AtomicUsize::new(0);
        let target = fastrand::usize(20..200);
        std::thread::scope(|scope| {
            for producer in &mut self.0 {
                let end = producer.offsets.len() + BATCHES_PER_ROUND;
                scope.spawn(move || producer.run(address, end, acknowledged));
            }
            wait_until("acknowledgements", || acknowledged.load(Relaxed) >= target);
            fault();
        });
    }

    /// Settles what was in flight, and checks that the log has each batch once, where it was
    /// acknowledged, and nothing else.
    fn verify(&mut self, broker: &Broker) {
        for producer in &mut self.0 {
            let settled = producer.run(broker.address(), producer.sent, &AtomicUsize::new(0));
            assert!(settled.is_some(), "{}", broker.stderr());
        }
        for partition in 0..PARTITIONS {
            let log = broker.client().read_all(TOPIC, partition);
            let mut expected = 0;
            for producer in self
                .0
                .iter()
                .filter(|producer| producer.partition == partition)
            {
                assert!(producer.offsets.is_sorted_by(|a, b| a < b));
                let offsets = producer
                    .offsets
                    .iter()
                    .flat_map(|&base| (base..).take(RECORDS_PER_BATCH));
                for (sequence, offset) in offsets.enumerate() {
                    let stored = log
                        .get(offset as usize)
                        .expect("an acknowledged record is lost");
                    assert_eq!(stored.offset, offset);
                    assert!(stored.value.as_deref() == Some(producer.value(sequence).as_bytes()));
                    expected += 1;
                }
            }
            assert_eq!(log.len(), expected, "records were duplicated");
            println!("partition {partition}: {expected} records, each once");
        }
    }
}

/// The topic setting with which no write waits for a sync.
pub const UNSYNCED: (&str, &str) = ("flush.messages", "9223372036854775807");

fn create_topic(broker: &Broker, configs: &[(&str, &str)]) {
    let configs = [&[("segment.bytes", "1048576")], configs].concat();
    broker
        .client()
        .create_topic_with(TOPIC, PARTITIONS, &configs);
}

#[test]
fn kill_9_under_load_loses_and_duplicates_nothing() {
    let mut broker = Broker::start_with(&[("log.flush.offset.checkpoint.interval.ms", "40")]);
    create_topic(&broker, &[UNSYNCED]);
    let mut load = Load::new(&broker);
    for round in 0..rounds() {
        load.interrupt(broker.address(), || broker.kill());
        change_cores(&mut broker, round);
        broker.start_again();
    }
    load.verify(&broker);
}

fn change_cores(broker: &mut Broker, round: usize) {
    broker.set_cores(1 + round % hayase::runtime::allowed_cores().len().min(2));
}

#[test]
fn by_default_kill_9_loses_nothing_on_any_file_system() {
    let mounts = [Volume::ext4, Volume::xfs, Volume::tmpfs, Volume::ramfs];
    for volume in mounts.into_iter().filter_map(|mount| mount()) {
        let mut broker = broker_on(&volume);
        create_topic(&broker, &[]);
        let mut load = Load::new(&broker);
        let mut round = 0;
        // Until a shard has made its first journal file, each log is synced by itself.
        while round < rounds() || !broker.stderr().contains("replayed the journal") {
            assert!(round < rounds() + 20, "{}", broker.stderr());
            load.interrupt(broker.address(), || broker.kill());
            change_cores(&mut broker, round);
            broker.start_again();
            round += 1;
        }
        load.verify(&broker);
    }
}

fn broker_on(volume: &Volume) -> Broker {
    let builder = Broker::builder().data_dir(volume.path().join("data"));
    builder
        .set("log.flush.offset.checkpoint.interval.ms", 40)
        .start()
}

fn cut_power_under_load(load: &mut Load, broker: &mut Broker, volume: &Volume) {
    load.interrupt(broker.address(), || {
        volume.cut_power();
        broker.kill();
    });
    volume.remount();
    broker.start_again();
}

fn writes_a_segment_directly(broker: &Broker) -> bool {
    let process = procfs::process::Process::new(broker.pid() as i32).unwrap();
    // Only the direct handle of a segment is not open for reading.
    process.fd().unwrap().flatten().any(|fd| {
        let is_segment = |path: &std::path::Path| path.extension().is_some_and(|it| it == "log");
        matches!(&fd.target, procfs::process::FDTarget::Path(path) if is_segment(path))
            && !fd.mode().contains(procfs::process::FDPermissions::READ)
    })
}

#[test]
fn direct_writes_survive_kills_and_power_cuts() {
    let Some(volume) = Volume::xfs() else { return };
    let mut broker = broker_on(&volume);
    create_topic(&broker, &[]);
    let mut load = Load::new(&broker);
    load.0.iter_mut().for_each(|it| it.is_bulk = true);
    let mut direct_rounds = 0;
    for round in 0..rounds() + 8 {
        let cuts_power = direct_rounds % 2 == 0;
        load.interrupt(broker.address(), || {
            direct_rounds += usize::from(writes_a_segment_directly(&broker));
            cuts_power.then(|| volume.cut_power());
            broker.kill();
        });
        cuts_power.then(|| volume.remount());
        change_cores(&mut broker, round);
        broker.start_again();
        if direct_rounds == rounds() {
            break;
        }
    }
    assert!(direct_rounds >= 2);
    load.verify(&broker);
}

#[test]
fn by_default_a_power_cut_loses_and_duplicates_nothing() {
    let Some(volume) = Volume::xfs() else { return };
    let mut broker = broker_on(&volume);
    create_topic(&broker, &[]);
    let mut load = Load::new(&broker);
    for round in 0..rounds() {
        change_cores(&mut broker, round);
        cut_power_under_load(&mut load, &mut broker, &volume);
    }
    load.verify(&broker);
}

#[test]
fn without_flushing_a_power_cut_leaves_a_log_that_opens() {
    let Some(volume) = Volume::xfs() else { return };
    let mut broker = broker_on(&volume);
    create_topic(&broker, &[UNSYNCED]);
    let mut lost = 0;
    for _ in 0..rounds() {
        let mut load = Load::new(&broker);
        cut_power_under_load(&mut load, &mut broker, &volume);
        let mut client = broker.client();
        for partition in 0..PARTITIONS {
            let log = client.read_all(TOPIC, partition);
            assert!(
                log.iter()
                    .map(|record| record.offset)
                    .eq(0..log.len() as i64)
            );
            assert_eq!(
                client.append(TOPIC, partition, batch(&["after"])),
                log.len() as i64
            );
            let producers = load
                .0
                .iter()
                .filter(|producer| producer.partition == partition);
            let offsets = producers.flat_map(|producer| &producer.offsets);
            lost += offsets
                .filter(|&&offset| offset >= log.len() as i64)
                .count();
        }
    }
    assert!(
        lost > 0,
        "the cuts dropped no unsynced write, so they prove nothing"
    );
}

#[test]
fn flush_ms_syncs_a_quiet_partition() {
    let Some(volume) = Volume::xfs() else { return };
    let mut broker = broker_on(&volume);
    broker
        .client()
        .create_topic_with(TOPIC, 1, &[UNSYNCED, ("flush.ms", "20")]);
    broker.client().append(TOPIC, 0, batch(&["a", "b"]));
    let checkpoint = broker.data_dir().join("recovery-point-offset-checkpoint");
    wait_until("a sync", || {
        fs::read_to_string(&checkpoint).is_ok_and(|text| text.contains("ledger 0 2"))
    });
    volume.cut_power();
    broker.kill();
    volume.remount();
    broker.start_again();
    assert_eq!(broker.client().read_values(TOPIC, 0), ["a", "b"]);
}

#[test]
fn a_full_disk_refuses_writes_serves_reads_and_recovers() {
    fill_the_disk_under_load(&[]);
}

#[test]
fn so_does_a_full_disk_under_a_topic_without_syncs() {
    fill_the_disk_under_load(&[UNSYNCED]);
}

fn fill_the_disk_under_load(configs: &[(&str, &str)]) {
    for volume in [Volume::tmpfs(), Volume::xfs()].into_iter().flatten() {
        let mut broker = broker_on(&volume);
        create_topic(&broker, configs);
        let mut load = Load::new(&broker);
        load.interrupt(broker.address(), || volume.fill());
        let refused = |broker: &Broker| {
            let answer = broker
                .client()
                .produce(TOPIC, 0, batch(&["y".repeat(1_000_000)]));
            assert_eq!(
                error_of(answer.error_code),
                Some(ErrorCode::KafkaStorageError)
            );
        };
        let readable = |broker: &Broker| {
            for producer in &load.0 {
                let log = broker.client().read_all(TOPIC, producer.partition);
                assert!(
                    producer
                        .offsets
                        .iter()
                        .all(|&offset| offset < log.len() as i64)
                );
            }
        };
        volume.fill();
        refused(&broker);
        readable(&broker);
        broker.kill();
        volume.fill();
        broker.start_again();
        readable(&broker);
        new_producer_id(&mut broker.client());

        volume.make_room();
        wait_until("writes to resume", || {
            let acknowledged = AtomicUsize::new(0);
            load.0
                .iter_mut()
                .all(|p| p.run(broker.address(), p.sent + 1, &acknowledged).is_some())
        });
        load.verify(&broker);
        broker.kill_and_restart();
        load.verify(&broker);
    }
}

#[test]
fn steady_syncs_neither_starve_rolled_segments_nor_hide_records_after_a_crash() {
    let mut broker = Broker::start();
    create_topic(&broker, &[]);
    let mut load = Load::new(&broker);
    let folder = broker.data_dir().join("ledger-0");
    load.interrupt(broker.address(), || {
        wait_until("a rolled segment's snapshot", || {
            let mut files = fs::read_dir(&folder).unwrap().flatten();
            files.any(|file| file.path().extension().is_some_and(|e| e == "snapshot"))
        });
        broker.kill();
    });
    assert!(
        load.0[0].offsets.len() < BATCHES_PER_ROUND,
        "the snapshot waited for the load to end"
    );
    broker.start_again();
    let mut client = broker.client();
    for producer in &load.0 {
        assert!(producer.offsets.last() < Some(&client.end_offset(TOPIC, producer.partition)));
    }
}
