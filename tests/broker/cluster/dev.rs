//! `hayase dev` and its children.

use std::fs::{self, File};
use std::net::TcpListener;

use hayase::runtime::{allowed_cores, pin_thread};
use tempfile::TempDir;

use crate::support::*;

/// Its output, and its temporary directory, are in `dir`.
struct Dev {
    process: Running,
    dir: TempDir,
}

impl Dev {
    fn spawn(arguments: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let [stdout, stderr] =
            ["out", "log"].map(|name| File::create(dir.path().join(name)).unwrap());
        let child = hayase()
            .args(["dev", "--set", "broker.session.timeout.ms=6000"])
            .args(arguments.split(' '))
            .env("TMPDIR", dir.path())
            // It would stop `hayase serve`.
            .env("KAFKA_SSL_CLIENT_AUTH", "required")
            .stdout(stdout)
            .stderr(stderr)
            .spawn();
        Self {
            process: Running(child.unwrap()),
            dir,
        }
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.dir.path().join(name)).unwrap()
    }

    fn shell(&self) -> Shell {
        wait_for("the ready line", || {
            let out = self.read("out");
            let (servers, _) = out.strip_prefix("hayase ready on ")?.split_once(' ')?;
            Some(Shell(servers.to_owned()))
        })
    }

    /// Of every broker that it has started, in order.
    fn pids(&self) -> Vec<u32> {
        let pid = |line: &str| line.split_once(" is process ")?.1.parse().ok();
        self.read("log").lines().filter_map(pid).collect()
    }

    fn end(&mut self, name: &str) -> bool {
        signal(self.process.0.id(), name);
        self.process.wait_for_exit().success()
    }
}

impl Drop for Dev {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.read("log"));
        }
    }
}

fn is_running(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn the_others_outlive_a_killed_broker_and_it_can_come_back() {
    let mut dev = Dev::spawn("--port 0");
    let shell = dev.shell();
    assert_eq!(shell.0.split(',').count(), 3);
    assert!(dev.read("log").contains("node 3 | hayase ready on"));
    shell.ok("topic create t -p 3");
    shell.run("produce t", b"a\nb\nc\n", 0);

    signal(dev.pids()[1], "KILL");
    wait_until("the death to be noticed", || {
        dev.read("log").contains("node 2 ended")
    });
    shell.run("produce t", b"d\ne\nf\n", 0);
    assert_eq!(shell.ok("consume t -e").lines().count(), 6);
    signal(dev.process.0.id(), "USR1");
    wait_until("the cluster to be whole", || {
        let check = shell.command("cluster describe --check").output().unwrap();
        check.status.success()
    });

    assert!(dev.end("INT"));
    assert_eq!(dev.read("out").lines().count(), 1);
    assert_eq!(
        dev.pids().into_iter().map(is_running).collect::<Vec<_>>(),
        [false; 4]
    );
    assert_eq!(
        fs::read_dir(dev.dir.path()).unwrap().count(),
        2,
        "data is left"
    );
}

#[test]
fn a_data_directory_is_kept_and_no_broker_outlives_a_kill() {
    let data = TempDir::new().unwrap();
    let arguments = format!("--port 0 --data-dir {}", data.path().display());
    let mut dev = Dev::spawn(&format!("{arguments} --brokers 1"));
    dev.shell().run("produce t", b"kept\n", 0);
    assert!(dev.end("TERM"));
    assert!(data.path().join("node-1/.hayase_cleanshutdown").exists());

    let mut dev = Dev::spawn(&format!("{arguments} --brokers 4"));
    assert_eq!(dev.shell().ok("consume t -e"), "kept\n");
    dev.end("KILL");
    assert_eq!(dev.pids().len(), 4);
    wait_until("the brokers to end", || {
        !dev.pids().into_iter().any(is_running)
    });
}

#[test]
fn the_brokers_share_one_memory_budget_unless_it_is_set() {
    let budgets_mib = |arguments| {
        let dev = Dev::spawn(arguments);
        dev.shell();
        let budget = |line: &str| {
            let (_, rest) = line.split_once("memory.budget.bytes is ")?;
            rest.split_once(' ')?.0.parse::<u64>().ok()
        };
        wait_for("each broker's budget", || {
            let found = Vec::from_iter(dev.read("log").lines().filter_map(budget));
            (found.len() == dev.pids().len()).then_some(found)
        })
    };
    // A budget is rounded down to a multiple of the shards, so each broker is kept to one.
    std::thread::scope(|scope| {
        scope.spawn(|| {
            pin_thread(allowed_cores()[0]).unwrap();
            let whole = budgets_mib("--port 0 --brokers 1")[0];
            assert_eq!(budgets_mib("--port 0 --brokers 2"), [whole / 2; 2]);
            let given = "--port 0 --brokers 2 --set memory.budget.bytes=4294967296";
            assert_eq!(budgets_mib(given), [4096; 2]);
        });
    });
}

#[test]
fn a_start_that_fails_says_why_and_leaves_no_process() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    for (arguments, reason) in [
        (
            &*format!("--brokers 1 --port {port}"),
            "node 1 | error: cannot listen",
        ),
        (
            "--port 0 --set num.partitions=none",
            "before the cluster was ready",
        ),
        ("--port 0 --set node.id=7", "node.id cannot be set"),
        ("--port 65535", "there are not 3 ports"),
    ] {
        let mut dev = Dev::spawn(arguments);
        assert_eq!(dev.process.wait_for_exit().code(), Some(1));
        assert!(dev.read("log").contains(reason), "{arguments}");
        assert!(dev.read("out").is_empty() && !dev.pids().into_iter().any(is_running));
    }
}
