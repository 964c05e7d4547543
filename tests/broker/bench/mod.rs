//! `hayase bench`, as its users run it.

mod faults;
mod proxy;
mod queue;
mod series;
mod shapes;
mod workers;

use std::path::Path;
use std::process::{Child, Stdio};
use std::time::Duration;

use hayase::client::Admin;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

/// Ends after 100 records however slow the machine is.
const TINY: &str =
    "latency --rate 500 --max-bytes 100KiB --warmup 0s --duration 60s --allow-missed-rate";
const UNTIL_STOPPED: &str = "latency --rate 200 --partitions 1 --topic t --warmup 0s --duration 5m";

/// A run in a directory of its own, which is also where it makes its temporary one.
struct Bench {
    child: Child,
    dir: TempDir,
}

struct Outcome {
    succeeded: bool,
    stdout: String,
    stderr: String,
    json: Value,
    dir: TempDir,
}

impl Bench {
    fn start(arguments: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let child = hayase()
            .arg("bench")
            .args(arguments.split(' '))
            .args(["--json", "result.json"])
            .current_dir(&dir)
            .env("TMPDIR", dir.path())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        Self { child, dir }
    }

    /// Returns once 50 records of an endless run are in the broker.
    fn under_way(broker: &Broker) -> Self {
        broker.client().create_topic("t", 1);
        let bench = Self::start(&format!(
            "{UNTIL_STOPPED} -b {} --broker-pid {}",
            broker.address(),
            broker.pid()
        ));
        await_records(broker, 50);
        bench
    }

    fn interrupt(self) -> Outcome {
        signal(self.child.id(), "INT");
        self.finish()
    }

    fn finish(self) -> Outcome {
        let output = self.child.wait_with_output().unwrap();
        let json = std::fs::read(self.dir.path().join("result.json"));
        Outcome {
            succeeded: output.status.success(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
            json: json.map_or(Value::Null, |json| serde_json::from_slice(&json).unwrap()),
            dir: self.dir,
        }
    }
}

impl Outcome {
    fn count(&self, pointer: &str) -> u64 {
        let count = self.json.pointer(pointer).and_then(Value::as_u64);
        count.unwrap_or_else(|| panic!("no {pointer}: {}", self.stderr))
    }

    /// Lost, duplicated, reordered and corrupt.
    fn faults(&self) -> [u64; 4] {
        ["/lost", "/duplicated", "/reordered", "/corrupt"].map(|kind| self.count(kind))
    }

    fn assert_failed_with(&self, words: &str) {
        assert!(
            !self.succeeded && self.stderr.contains(words),
            "{}",
            self.stderr
        );
    }
}

fn passing(arguments: &str) -> Outcome {
    let outcome = Bench::start(arguments).finish();
    assert!(
        outcome.succeeded,
        "{arguments}: {}{}",
        outcome.stdout, outcome.stderr
    );
    outcome
}

fn await_records(broker: &Broker, more: i64) {
    let mut client = broker.client();
    let end = client.end_offset("t", 0) + more;
    wait_until("records arrive", || client.end_offset("t", 0) >= end);
}

fn names_in(dir: &Path) -> Vec<String> {
    let name = |entry: std::io::Result<std::fs::DirEntry>| {
        entry.unwrap().file_name().into_string().unwrap()
    };
    let mut names: Vec<_> = std::fs::read_dir(dir).unwrap().map(name).collect();
    names.sort();
    names
}

#[test]
fn a_replicated_run_starts_three_brokers_and_each_gets_every_record() {
    let patience = "--broker-config broker.session.timeout.ms=6000 --timeout 60s";
    let run = passing(&format!(
        "replicated --partitions 3 --consumers 1 --max-bytes 100KiB --warmup 0s --duration 60s --keep {patience}"
    ));
    assert_eq!(
        (run.count("/records_consumed"), run.faults()),
        (100, [0; 4])
    );
    let data = run
        .dir
        .path()
        .join(&names_in(run.dir.path())[0])
        .join("data");
    assert_eq!(names_in(&data), ["node-1", "node-2", "node-3"]);
    for node in names_in(&data) {
        let node = data.join(node);
        let folders = names_in(&node)
            .into_iter()
            .filter(|name| name.starts_with("hayase-bench"));
        let logs =
            folders.flat_map(|name| std::fs::read(node.join(name).join(format!("{:020}.log", 0))));
        assert_eq!(
            logs.map(|log| stored_records(&log).len()).sum::<usize>(),
            100
        );
    }
}

#[test]
fn a_run_on_its_own_broker_writes_every_output_and_leaves_nothing_else() {
    let run = passing(&format!(
        "{TINY} --html report.html --histogram-log latency.hlog"
    ));
    assert_eq!(
        names_in(run.dir.path()),
        ["latency.hlog", "report.html", "result.json"]
    );
    for pointer in [
        "/records_acked",
        "/records_consumed",
        "/produce_latency_us/count",
    ] {
        assert_eq!(run.count(pointer), 100, "{pointer}");
    }
    assert_eq!(run.faults(), [0; 4]);
    assert!(
        run.stdout.contains("100 acknowledged: 0 lost"),
        "{}",
        run.stdout
    );
    assert!(run.count("/broker/peak_rss_bytes") > 1 << 20);
    assert!(run.json["broker"]["cpu_secs_per_gib"].as_f64().unwrap() > 0.0);
    assert_eq!(run.count("/settings/rate"), 500);

    let html = std::fs::read_to_string(run.dir.path().join("report.html")).unwrap();
    assert!(
        html.contains("Latency by percentile")
            && html.contains("End-to-end latency over time")
            && html.contains("<svg")
            && !html.contains("<script")
    );
    let log = std::fs::read(run.dir.path().join("latency.hlog")).unwrap();
    let maxima = IntervalLogIterator::new(&log).filter_map(|entry| match entry.unwrap() {
        LogEntry::Interval(line) if line.tag()?.as_str() == "produce" => Some(line.max() as u64),
        _ => None,
    });
    assert_eq!(maxima.max(), Some(run.count("/produce_latency_us/max")));
}

#[test]
fn every_reader_gets_every_record_in_each_way_of_running() {
    for (options, readers) in [
        (
            "--consume group --topics 2 --consumers 3 --fan-out 2 --broker-config group.initial.rebalance.delay.ms=0",
            2,
        ),
        (
            "--keys 50 --producers 3 --consumers 9 --codec zstd --compressibility 0.5",
            1,
        ),
        ("--acks 0 --batch-size 0 --fan-out 3", 3),
        ("--backlog 60KiB --rate 0", 1),
        ("--consumers 0", 0),
    ] {
        let tiny = if options.contains("--rate") {
            TINY.replace(" --rate 500", "")
        } else {
            TINY.to_owned()
        };
        let run = passing(&format!("{tiny} {options}"));
        assert!(run.count("/records_acked") >= 60, "{options}");
        assert_eq!(
            run.count("/records_consumed"),
            readers * run.count("/records_acked"),
            "{options}"
        );
        assert_eq!(
            run.stdout.contains("evicted"),
            options.contains("backlog"),
            "{}",
            run.stdout
        );
    }
}

#[test]
fn only_topics_that_the_run_created_are_deleted() {
    let broker = Broker::start();
    let address = broker.address().to_string();
    let topics = || {
        let topics = Admin::connect(address.as_str()).unwrap().topics().unwrap();
        topics
            .into_iter()
            .filter(|topic| !topic.internal)
            .map(|topic| topic.name)
            .collect::<Vec<_>>()
    };
    passing(&format!("{TINY} -b {address}"));
    assert_eq!(topics(), [""; 0]);
    passing(&format!(
        "{TINY} -b {address} --topic mine --partitions 1 --keep"
    ));
    let again = passing(&format!("{TINY} -b {address} --topic mine"));
    assert_eq!(again.count("/records_consumed"), 100);
    assert_eq!(topics(), ["mine"]);
    assert_eq!(broker.client().end_offset("mine", 0), 200);
}

#[test]
fn a_paused_broker_shows_in_p99_and_an_interrupt_gives_checked_partial_results() {
    let broker = Broker::start();
    let bench = Bench::under_way(&broker);
    broker.signal("STOP");
    std::thread::sleep(Duration::from_secs(1));
    broker.signal("CONT");
    await_records(&broker, 300);
    let run = bench.interrupt();
    run.assert_failed_with("interrupted");
    assert!(run.stdout.contains("partial results"), "{}", run.stdout);
    assert!(
        run.count("/produce_latency_us/p99") > 500_000,
        "{}",
        run.stdout
    );
    assert!(
        run.count("/end_to_end_latency_us/p99") > 500_000,
        "{}",
        run.stdout
    );
    assert_eq!(run.count("/records_consumed"), run.count("/records_acked"));
    let timeline = run.json["timeline"].as_array().unwrap().iter();
    let maxima = timeline.filter_map(|point| point["produce_latency_us"]["max"].as_u64());
    assert_eq!(maxima.max(), Some(run.count("/produce_latency_us/max")));
}

#[test]
fn a_broker_that_dies_gives_partial_results_and_no_false_loss() {
    let mut broker = Broker::start();
    let bench = Bench::under_way(&broker);
    broker.kill();
    let run = bench.finish();
    run.assert_failed_with("exited");
    assert!(run.count("/records_acked") > 0);
    assert_eq!(run.faults(), [0; 4]);
    // The harness keeps the port, with nothing listening.
    let address = broker.address().to_string();
    Bench::start(&format!("-b {address}"))
        .finish()
        .assert_failed_with(&address);
}

#[test]
fn the_help_names_every_built_in_workload() {
    let help = hayase().args(["bench", "--help"]).output().unwrap().stdout;
    let help = String::from_utf8(help).unwrap();
    let words = Vec::from_iter(help.split([' ', ',', '\n']));
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/bench/workloads");
    for file in names_in(Path::new(folder)) {
        assert!(words.contains(&file.trim_end_matches(".yaml")), "{file}");
    }
}

#[test]
fn mistakes_are_explained_before_anything_runs() {
    for (arguments, words) in [
        ("bluk", "The built-in workloads are bulk"),
        (
            "--record-size 5",
            "record-size is 5, but must be at least 20",
        ),
        (
            "--html missing/report.html",
            "cannot write missing/report.html",
        ),
        ("--broker-config log.segment.bytes=x", "log.segment.bytes"),
        ("floor latency", "--rate 0"),
        ("--rate 10,000", "not a number such as 500, 10k or 1.5M"),
        ("--max-p99 5ms", "needs a fixed rate"),
        (
            "--sweep partitons=1,2",
            "no setting partitons; there are topics",
        ),
        (
            "--sweep partitions=1,0",
            "with partitions=0: partitions is 0",
        ),
        ("--producers 0", "needs a --topic"),
        ("transactions --acks 1", "transactions need idempotent"),
    ] {
        let run = Bench::start(arguments).finish();
        run.assert_failed_with(words);
        assert_eq!(names_in(run.dir.path()), [""; 0]);
    }
}

#[test]
fn the_floor_and_a_broker_are_compared_in_each_format() {
    let workload = "unbatched --producers 4 --max-bytes 200KiB --warmup 0s --duration 60s";
    let runs = [passing(workload), passing(&format!("floor {workload}"))];
    assert!(runs[1].count("/records_acked") >= 2048);
    for (format, row) in [
        ("text", "unbatched  floor"),
        ("markdown", "| unbatched | floor |"),
        ("html", "<td>floor</td>"),
    ] {
        let files = runs.iter().map(|run| run.dir.path().join("result.json"));
        let output = hayase()
            .args(["bench", "compare", "--format", format])
            .args(files)
            .output()
            .unwrap();
        let table = String::from_utf8(output.stdout).unwrap();
        assert!(
            table.contains(row) && table.contains("ratios are to hayase"),
            "{table}"
        );
    }
}
