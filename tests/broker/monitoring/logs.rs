//! The log's two forms, and the ends of a process.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

const HOSTILE: &str = "a\nERROR forged\u{1b}[2J\u{9b}\u{202e}";
const SIGABRT: i32 = 6;

/// `hayase serve` in a directory of its own, which may be meant to die.
pub struct Served {
    running: Running,
    home: TempDir,
}

impl Served {
    /// An empty `fault` injects none.
    pub fn start(fault: &str, args: &[&str]) -> Self {
        let home = TempDir::new().unwrap();
        fs::write(home.path().join(HOSTILE), "no.such.key.at.all=1").unwrap();
        let mut command = serve_command(&[], &home.path().join("data"));
        command.args(args);
        command.envs((!fault.is_empty()).then_some(("HAYASE_TEST_FAULT", fault)));
        command.stdout(File::create(home.path().join("out")).unwrap());
        command.stderr(File::create(home.path().join("log")).unwrap());
        let running = Running(command.current_dir(&home).spawn().unwrap());
        Self { running, home }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.home.path().join("log")).unwrap()
    }

    /// Ends the injected fault `stall`.
    pub fn release(&self) {
        fs::write(self.home.path().join("release"), "").unwrap();
    }

    /// The whole log of a clean run.
    fn stop(mut self) -> String {
        let output = || fs::read_to_string(self.home.path().join("out")).unwrap();
        wait_until("the broker to be ready", || output().contains("ready"));
        signal(self.running.0.id(), "TERM");
        assert!(self.running.wait_for_exit().success());
        self.log()
    }
}

fn events(log: &str) -> Vec<Value> {
    let lines = log.lines();
    lines
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn a_name_can_neither_forge_a_line_nor_steer_a_terminal() {
    let text = Served::start("", &[HOSTILE, "--log-level", "warn"]).stop();
    let expected = r"WARN a\nERROR forged\u{1b}[2J\u{9b}\u{202e} line 1: no.such.key.at.all";
    assert!(
        text.contains(expected) && text.lines().count() == 1,
        "{text}"
    );

    let json = Served::start("", &[HOSTILE, "--log-format", "json"]).stop();
    assert!(json.is_ascii() && !json.contains('\u{1b}'), "{json}");
    let events = events(&json);
    assert!(events[0]["message"].as_str().unwrap().starts_with(HOSTILE));
    assert!(events[0]["level"] == "WARN" && events[0]["timestamp"].is_string());
    assert!(events.iter().any(|event| event["level"] == "INFO"));
}

#[test]
fn a_refused_start_is_json_too() {
    let mut served = Served::start("", &["missing.properties", "--log-format", "json"]);
    assert_eq!(served.running.wait_for_exit().code(), Some(1));
    let [event] = &events(&served.log())[..] else {
        panic!("{}", served.log());
    };
    let message = event["message"].as_str().unwrap();
    assert!(event["level"] == "ERROR" && message.starts_with("cannot read missing.properties"));
}

#[test]
fn a_panic_anywhere_aborts_the_process_and_says_where() {
    for (fault, thread) in [
        ("message", "hayase-shard-0"),
        ("task", "hayase-shard-0"),
        ("file-thread", "hayase-files"),
        ("control", "control"),
    ] {
        let mut served = Served::start(fault, &["--cores", "1", "--log-format", "json"]);
        assert_eq!(served.running.wait_for_exit().signal(), Some(SIGABRT));
        let log = served.log();
        let headline = format!("thread {thread} panicked at src/http/fault_injection.rs");
        assert!(
            log.contains(&headline) && log.contains("this is an injected fault"),
            "{log}"
        );
        let is_frame = |event: &Value| event["message"].to_string().contains("inject_fault::fail");
        assert!(events(&log).iter().any(is_frame), "{log}");
    }
}

#[test]
fn a_client_cannot_flood_the_log_with_bad_requests() {
    let broker = Broker::start();
    let refused = produce_request("__consumer_offsets", 0, batch(&["a"])).with_acks(0);
    for _ in 0..50 {
        let mut clients = [broker.client(), broker.client()];
        clients[0].write_raw(&[0, 0, 0, 2, 99, 99]).unwrap();
        clients[1].send(9, &refused);
        clients.iter_mut().for_each(Client::assert_closed);
    }
    let lines = broker.stderr().matches("closing the connection").count();
    assert!((2..10).contains(&lines), "{}", broker.stderr());
}

#[test]
fn a_hang_up_stops_it_cleanly() {
    let home = TempDir::new().unwrap();
    // The tests themselves may run under nohup.
    let mut command = serve_command(&["env", "--default-signal=HUP"], home.path());
    command.arg("--log-level=error").stdout(Stdio::piped());
    let mut running = Running(command.spawn().unwrap());
    let mut output = BufReader::new(running.0.stdout.take().unwrap()).lines();
    assert!(output.next().unwrap().unwrap().contains("ready"));
    signal(running.0.id(), "HUP");
    assert!(running.wait_for_exit().success());
}
