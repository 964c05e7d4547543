//! The broker on an ordinary host, and on one that stands in its way.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use hayase::load::ServeCommand;
use hayase::runtime::{allowed_cores, pin_thread};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::support::*;
use crate::volume::{is_root, skip};

const IO_URING_CALLS: [i64; 3] = [425, 426, 427];
const EPERM: u32 = 1;
const NOBODY: u32 = 65_534;

/// Checks that the start fails with one line that has `advice`.
fn assert_refused(mut command: Command, advice: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{message}");
    let lines = message
        .lines()
        .filter(|line| !line.contains("running on epoll"));
    assert!(message.contains(advice) && lines.count() == 1, "{message}");
}

/// Runs `test` on a thread whose children may not make this call.
fn without_call(call: i64, test: impl FnOnce() + Send) {
    let rules = BTreeMap::from([(call, Vec::new())]);
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        SeccompAction::Errno(EPERM),
        architecture,
    );
    let program: BpfProgram = filter.unwrap().try_into().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            seccompiler::apply_filter(&program).unwrap();
            test();
        });
    });
}

/// The command of a broker that may not fall back to epoll.
fn insisting(mut serve: Command) -> Command {
    serve.arg("--set=io.mode=uring");
    serve
}

/// Large enough to be handed off both ways.
pub fn write_and_read(mut client: Client) {
    client.create_topic("t", 1);
    let value = "v".repeat(500_000);
    client.append("t", 0, batch(&[&value]));
    assert!(client.read_values("t", 0) == [value]);
}

#[test]
fn under_a_seccomp_filter_the_broker_runs_on_epoll_and_says_so_once() {
    for call in IO_URING_CALLS {
        without_call(call, || {
            let broker = Broker::start();
            write_and_read(broker.client());
            let said = broker.stderr();
            assert_eq!(said.matches("running on epoll").count(), 1, "{said}");
            assert!(said.contains("Allow io_uring_setup"), "{said}");
        });
    }
}

#[test]
fn with_too_little_locked_memory_the_broker_runs_on_epoll() {
    let directory = tempfile::tempdir().unwrap();
    let serve = serve_command(&["prlimit", "--memlock=65536"], directory.path());
    let (_broker, client) = start_and_connect(serve);
    write_and_read(client);
}

#[test]
fn a_seccomp_filter_is_named_and_no_directory_is_made() {
    let directory = tempfile::tempdir().unwrap();
    let data_dir = directory.path().join("data");
    for call in IO_URING_CALLS {
        without_call(call, || {
            assert_refused(insisting(serve_command(&[], &data_dir)), "seccomp")
        });
    }
    assert!(!data_dir.exists());
}

#[test]
fn the_sysctl_is_named_when_it_is_set() {
    const SYSCTL: &str = "/proc/sys/kernel/io_uring_disabled";
    if !is_root() || !Path::new(SYSCTL).exists() {
        return skip("it needs root and Linux 6.6");
    }
    // The real setting would hit the whole machine, so the broker is shown its effects instead.
    let directory = tempfile::tempdir().unwrap();
    let setting = directory.path().join("setting");
    fs::write(&setting, "2\n").unwrap();
    let script = format!(r#"mount --bind "$0" {SYSCTL} && exec "$@""#);
    let wrapper = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        &script,
        setting.to_str().unwrap(),
    ];
    let unshare = serve_command(&wrapper, &directory.path().join("data"));
    without_call(IO_URING_CALLS[0], || {
        assert_refused(insisting(unshare), "kernel.io_uring_disabled=0")
    });
}

#[test]
fn too_little_locked_memory_is_named() {
    let directory = tempfile::tempdir().unwrap();
    assert_refused(
        insisting(serve_command(
            &["prlimit", "--memlock=65536"],
            directory.path(),
        )),
        "ulimit -l",
    );
}

#[test]
fn a_port_in_use_is_named() {
    let directory = tempfile::tempdir().unwrap();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let serve = ServeCommand::new(hayase().get_program().as_ref(), directory.path());
    assert_refused(
        serve.listen(taken.local_addr().unwrap()).build(),
        "--listen",
    );
}

fn start_and_connect(mut serve: Command) -> (Running, Client) {
    serve.stdout(Stdio::piped()).stderr(Stdio::null());
    let mut broker = Running(serve.spawn().unwrap());
    let mut ready = String::new();
    let mut stdout = BufReader::new(broker.0.stdout.take().unwrap());
    stdout.read_line(&mut ready).unwrap();
    let address = ready.split(' ').nth(3).expect("a ready line");
    (broker, Client::connect(address.parse().unwrap()))
}

/// One field of `/proc/PID/task/*/status` for each thread whose name starts with `prefix`.
fn thread_status(pid: u32, prefix: &str, field: &str) -> Vec<String> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let statuses =
        tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
    let value = |status: String| {
        Some(
            status
                .lines()
                .find_map(|line| line.strip_prefix(field))?
                .trim()
                .to_owned(),
        )
    };
    statuses
        .filter(|status| status.starts_with(&format!("Name:\t{prefix}")))
        .filter_map(value)
        .collect()
}

fn shard_cores(pid: u32) -> Vec<String> {
    let mut cores = thread_status(pid, "hayase-shard", "Cpus_allowed_list:");
    // glommio starts an idle thread that inherits the shard's name and core.
    cores.dedup();
    cores
}

#[test]
fn an_ordinary_user_with_default_limits_serves_on_the_one_core_allowed() {
    let directory = tempfile::tempdir().unwrap();
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o777)).unwrap();
    // By `cp`, since a descriptor open for writing in this process could leak into another's fork.
    let copy = directory.path().join("hayase");
    assert!(
        Command::new("cp")
            .arg(hayase().get_program())
            .arg(&copy)
            .status()
            .unwrap()
            .success()
    );
    let serve = ServeCommand::new(&copy, &directory.path().join("data")).listen(ANY_PORT);
    let limits = ["prlimit", "--memlock=8388608", "--nofile=1024"];
    let mut serve = serve.wrapped_in(&limits).build();
    if is_root() {
        serve.uid(NOBODY).gid(NOBODY);
    }
    let core = *allowed_cores().last().unwrap();
    let spawn = move || {
        pin_thread(core).unwrap();
        start_and_connect(serve)
    };
    let (broker, client) = std::thread::spawn(spawn).join().unwrap();
    write_and_read(client);
    assert_eq!(shard_cores(broker.0.id()), [core.to_string()]);
}

#[test]
fn each_shard_and_its_kernel_workers_have_one_core() {
    let expected = Vec::from_iter(allowed_cores().iter().take(2).map(usize::to_string));
    let broker = Broker::builder().cores(expected.join(",")).start();
    broker.client().create_topic("t", 2);
    for partition in 0..2 {
        broker
            .client()
            .append("t", partition, batch(&["v".repeat(500_000)]));
    }
    assert_eq!(shard_cores(broker.pid()), expected);
    let workers = thread_status(broker.pid(), "io", "Cpus_allowed_list:");
    assert!(
        !workers.is_empty() && workers.iter().all(|cores| expected.contains(cores)),
        "{workers:?}"
    );
}

#[test]
fn fewer_shards_than_cores_are_not_pinned() {
    let broker = Broker::builder().cores(1).start();
    let own = thread_status(broker.pid(), "control", "Cpus_allowed_list:");
    assert_eq!(shard_cores(broker.pid()), own);
}

#[test]
fn the_number_of_shards_follows_the_cpu_quota() {
    let name = format!("hayase-test-{:016x}", fastrand::u64(..));
    let own = procfs::process::Process::myself()
        .unwrap()
        .cgroups()
        .unwrap()
        .0;
    let v1 = own.iter().find(|it| it.controllers.contains(&"cpu".into()));
    let (parent, file) = match v1 {
        Some(own) => (format!("cpu{}", own.pathname), "cpu.cfs_quota_us"),
        None => (format!(".{}", own[0].pathname), "cpu.max"),
    };
    let cgroup = Path::new("/sys/fs/cgroup").join(parent).join(name);
    let limited = fs::create_dir(&cgroup).and_then(|()| fs::write(cgroup.join(file), "50000"));
    let shards = limited.map(|()| {
        let directory = tempfile::tempdir().unwrap();
        let script = r#"echo $$ >"$0/cgroup.procs" && exec "$@""#;
        let wrapper = ["sh", "-c", script, cgroup.to_str().unwrap()];
        let (broker, _) = start_and_connect(serve_command(&wrapper, directory.path()));
        BTreeSet::from_iter(thread_status(broker.0.id(), "hayase-shard", "Name:")).len()
    });
    wait_until("the cgroup to go", || {
        fs::remove_dir(&cgroup).is_ok() || !cgroup.exists()
    });
    match shards {
        Ok(count) => assert_eq!(count, 1),
        Err(_) => skip("no CPU cgroup can be made here"),
    }
}

#[test]
fn the_number_of_shards_fits_the_memory_budget() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = serve_command(&[], directory.path());
    command.arg("--set=memory.budget.bytes=30000000");
    let (broker, _) = start_and_connect(command);
    let names = BTreeSet::from_iter(thread_status(broker.0.id(), "hayase-shard", "Name:"));
    assert_eq!(names.len(), 1);
}

#[test]
fn a_wildcard_listener_takes_ipv6_and_advertises_the_canonical_name() {
    if !is_root() {
        return skip("it needs root");
    }
    let directory = tempfile::tempdir().unwrap();
    let hosts = directory.path().join("hosts");
    fs::write(&hosts, "127.0.0.2 node-0.nodes.test node-0\n").unwrap();
    let script = r#"
        ip link set lo up && hostname node-0 && mount --bind "$0" /etc/hosts || exit
        mkfifo "$0.out"
        "$1" serve --data-dir "$0.data" --listen 0.0.0.0:9092 >"$0.out" &
        head -n 1 "$0.out"
        "$1" cluster describe -b '[::1]:9092'
        kill $! && wait $!"#;
    let mut unshare = without_settings(Command::new("unshare"));
    unshare.args(["--net", "--uts", "--mount", "sh", "-c", script]);
    let output = (unshare.arg(hosts).arg(hayase().get_program()).output()).unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("ready on 0.0.0.0:9092"), "{output:?}");
    assert!(said.contains("node-0.nodes.test:9092"), "{output:?}");
}

#[test]
fn an_idle_broker_sleeps() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", 8);
    client.append("t", 0, batch(&["a"]));
    client.send(
        12,
        &fetch_request("t", 0, 1)
            .with_min_bytes(1)
            .with_max_wait_ms(600_000),
    );
    let activity = || {
        let switches = thread_status(broker.pid(), "hayase", "voluntary_ctxt_switches:");
        let states = thread_status(broker.pid(), "hayase", "State:");
        states
            .iter()
            .all(|state| state.starts_with('S'))
            .then_some(switches)
    };
    wait_until("a second in which no thread wakes", || {
        let before = activity();
        std::thread::sleep(Duration::from_secs(1));
        before.is_some() && activity() == before
    });
}

#[test]
fn sigint_stops_the_broker_cleanly() {
    let mut broker = Broker::start();
    broker.client().create_topic("t", 1);
    broker.client().append("t", 0, batch(&["a"]));
    broker.signal("INT");
    assert!(broker.wait_for_exit().success());
    let checkpoint = fs::read_to_string(broker.data_dir().join("recovery-point-offset-checkpoint"));
    assert_eq!(checkpoint.unwrap(), "0\n1\nt 0 1\n");
}

#[test]
fn an_idle_connection_is_closed() {
    let broker = Broker::start_with(&[("connections.max.idle.ms", "50")]);
    broker.client().assert_closed();
}
