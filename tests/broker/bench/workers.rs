//! Load from several workers: on loopback, and from network namespaces with clocks of their own.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use hayase::load::ServeCommand;
use tempfile::TempDir;

use super::proxy::{Fault, Proxy};
use super::{Bench, TINY, UNTIL_STOPPED, await_records, passing};
use crate::support::*;
use crate::volume::is_root;

const BINARY: &str = env!("CARGO_BIN_EXE_hayase");

struct Worker {
    child: Child,
    address: String,
}

impl Worker {
    /// `wrapper` goes before the binary in its command.
    fn start(wrapper: &[&str], token_file: &Path, listen: &str) -> Self {
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL"]).args(wrapper);
        command.args([
            BINARY,
            "bench",
            "worker",
            "--cores=1",
            "--listen",
            listen,
            "--token-file",
        ]);
        let mut child = command
            .arg(token_file)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let line = BufReader::new(child.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        let address = line.strip_prefix("listening on ").unwrap().to_owned();
        Self { child, address }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

fn token_file(dir: &TempDir, name: &str, text: &str) -> PathBuf {
    std::fs::write(dir.path().join(name), text).unwrap();
    dir.path().join(name)
}

/// Two workers on loopback, and the flags that use them.
fn two_workers(dir: &TempDir) -> ([Worker; 2], String) {
    let token = token_file(dir, "token", "sixteen letters or more\n");
    let workers = [(); 2].map(|()| Worker::start(&[], &token, "127.0.0.1:0"));
    let windows = token_file(dir, "windows", "\u{feff}sixteen letters or more\r\n");
    let flags = format!(
        "--workers {},{} --token-file {}",
        workers[0].address,
        workers[1].address,
        windows.display()
    );
    (workers, flags)
}

#[test]
fn records_of_one_worker_are_checked_by_another() {
    let dir = TempDir::new().unwrap();
    let (_workers, flags) = two_workers(&dir);
    let broker = Broker::start_with(&[
        ("group.initial.rebalance.delay.ms", "0"),
        ("offsets.topic.num.partitions", "2"),
        ("transaction.state.log.num.partitions", "2"),
    ]);
    for options in [
        "--consumers 1",
        "--consumers 2 --consume group",
        "--producers 3 --transaction-records 9",
    ] {
        let run = passing(&format!("{TINY} {options} {flags} -b {}", broker.address()));
        let acked = run.count("/records_acked");
        assert!(acked >= 100, "{options}");
        for pointer in [
            "/records_consumed",
            "/produce_latency_us/count",
            "/end_to_end_latency_us/count",
        ] {
            assert_eq!(run.count(pointer), acked, "{options}: {pointer}");
        }
        assert!(run.stdout.contains("may be off by up to"), "{}", run.stdout);
    }

    let proxy = Proxy::start(Fault::Produced(|values| drop(values.drain(2..5))));
    let load =
        "--partitions 1 --consumers 1 --batch-size 8KiB --acks 1 --warmup 0s --max-bytes 70KiB";
    let run = Bench::start(&format!(
        "{load} --duration 60s {flags} -b {}",
        proxy.address
    ))
    .finish();
    run.assert_failed_with("the check failed: 3 lost, 0 duplicated");
}

#[test]
fn a_worker_takes_orders_only_with_its_token() {
    let (dir, broker) = (TempDir::new().unwrap(), Broker::start());
    let ([worker, _other], flags) = two_workers(&dir);
    let run =
        |flags: &str| Bench::start(&format!("{TINY} -b {} {flags}", broker.address())).finish();
    let wrong = token_file(&dir, "wrong", "sixteen other letters");
    let with = |address: &str| format!("--workers {address} --token-file {}", wrong.display());
    run(&with(&worker.address)).assert_failed_with("the tokens differ");
    run(&with(&broker.address().to_string())).assert_failed_with("does not answer as");
    run(&format!("--workers {}", worker.address)).assert_failed_with("shared token");
    assert!(run(&flags).succeeded);

    let output = hayase().args(["bench", "worker"]).output().unwrap();
    assert!(
        String::from_utf8(output.stderr)
            .unwrap()
            .contains("shared token")
    );
}

#[test]
fn a_run_ends_without_a_false_loss_when_either_side_dies() {
    let (dir, broker) = (TempDir::new().unwrap(), Broker::start());
    let ([_writer, reader], flags) = two_workers(&dir);
    broker.client().create_topic("t", 1);
    let start = || {
        let bench = Bench::start(&format!("{UNTIL_STOPPED} {flags} -b {}", broker.address()));
        await_records(&broker, 100);
        bench
    };
    let mut orphaning = start();
    let second = Bench::start(&format!("{TINY} {flags} -b {}", broker.address())).finish();
    second.assert_failed_with("busy with another run");
    let _ = (orphaning.child.kill(), orphaning.child.wait());

    let (bench, address) = (start(), reader.address.clone());
    drop(reader);
    let run = bench.finish();
    run.assert_failed_with(&format!("the worker at {address}"));
    assert_eq!(run.faults(), [0; 4]);
}

/// A broker's namespace, joined to one for each of two workers.
struct Network([String; 3]);

impl Network {
    fn new() -> Self {
        let network =
            Self([0, 1, 2].map(|index| format!("hayase-bench-{}-{index}", std::process::id())));
        let [hub, workers @ ..] = &network.0;
        let mut script = format!(
            "ip netns add {hub}; ip -n {hub} link set lo up; ip -n {hub} address add 10.9.0.1 dev lo"
        );
        for (name, net) in workers.iter().zip(1..) {
            script += &format!(
                "; ip netns add {name}; ip -n {hub} link add to{net} up type veth peer name up0 netns {name}
                 ip -n {hub} address add 10.9.{net}.1/24 dev to{net}; ip -n {name} address add 10.9.{net}.2/24 dev up0
                 ip -n {name} link set up0 up; ip -n {name} route add default via 10.9.{net}.1"
            );
        }
        assert!(
            Command::new("sh")
                .args(["-ec", &script])
                .status()
                .unwrap()
                .success()
        );
        network
    }

    fn enter(&self, index: usize) -> String {
        format!("--net=/run/netns/{}", self.0[index])
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for name in &self.0 {
            let _ = Command::new("ip").args(["netns", "delete", name]).status();
        }
    }
}

#[test]
fn workers_in_other_namespaces_agree_on_the_time_whatever_their_clocks() {
    if !is_root() || Command::new("ip").arg("-V").output().is_err() {
        return skip("it needs root and ip");
    }
    let (network, dir) = (Network::new(), TempDir::new().unwrap());
    let token = token_file(&dir, "token", "sixteen letters or more");
    let workers = [(1, "--monotonic=0"), (2, "--monotonic=86400")].map(|(index, offset)| {
        let wrapper = [
            "nsenter",
            &network.enter(index),
            "unshare",
            "--time",
            offset,
        ];
        Worker::start(&wrapper, &token, &format!("10.9.{index}.2:0"))
    });
    let serve = ServeCommand::new(BINARY.as_ref(), &dir.path().join("data"))
        .listen("10.9.0.1:9092".parse().unwrap());
    let mut serve = without_settings(serve.wrapped_in(&["nsenter", &network.enter(0)]).build());
    let mut child = serve
        .arg("--cores=1")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(child.stdout.take().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap();
    let _broker = Worker {
        child,
        address: String::new(),
    };

    let (addresses, result) = (
        workers.each_ref().map(|it| &*it.address).join(","),
        dir.path().join("result"),
    );
    let mut bench = Command::new("nsenter");
    bench
        .args([&network.enter(0), BINARY, "bench"])
        .args(TINY.split(' '));
    bench.args([
        "-b",
        "10.9.0.1:9092",
        "--consumers=1",
        "--workers",
        &addresses,
        "--token-file",
    ]);
    let output = bench
        .arg(&token)
        .arg("--json")
        .arg(&result)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let result: serde_json::Value =
        serde_json::from_slice(&std::fs::read(result).unwrap()).unwrap();
    assert_eq!(result["records_consumed"], 100);
    let longest_us = result["end_to_end_latency_us"]["max"].as_u64().unwrap();
    assert!((1..60_000_000).contains(&longest_us), "{longest_us}");
}
