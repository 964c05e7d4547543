//! `hayase serve` as a child process, on a directory and a port of its own.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use hayase::load::{ReservedPort, ServeCommand, reports_ready};
use hayase::security::ClientSecurity;
use tempfile::TempDir;

use super::{Client, wait_for, wait_until};

const BINARY: &str = env!("CARGO_BIN_EXE_hayase");
pub const ANY_PORT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// The binary under test, without the `HAYASE_*` variables of whoever runs the tests.
pub fn hayase() -> Command {
    without_settings(Command::new(BINARY))
}

pub fn without_settings(mut command: Command) -> Command {
    for (name, _) in std::env::vars_os() {
        let is_setting = |start: &&str| name.to_string_lossy().starts_with(start);
        if ["HAYASE_", "KAFKA_", "CLUSTER_ID"].iter().any(is_setting) {
            command.env_remove(name);
        }
    }
    // Hides the developer's own profiles.
    command.env("XDG_CONFIG_HOME", "/nonexistent");
    command.stdin(Stdio::null());
    command
}

/// Sends a signal by its name, such as `INT`, to a process that the test started.
#[track_caller]
pub fn signal(pid: u32, name: &str) {
    let script = format!("kill -s {name} {pid}");
    let status = Command::new("sh").args(["-c", &script]).status();
    assert!(status.unwrap().success());
}

pub fn free_port() -> ReservedPort {
    ReservedPort::new().unwrap()
}

/// The command of a broker on a port of the kernel's choosing, for a test that must run the process
/// itself. `wrapper` is a program that execs its last arguments, or empty.
pub fn serve_command(wrapper: &[&str], data_dir: &Path) -> Command {
    let serve = ServeCommand::new(BINARY.as_ref(), data_dir).listen(ANY_PORT);
    without_settings(serve.wrapped_in(wrapper).build())
}

/// How to start a broker. By default it has two shards and a fresh directory.
#[derive(Default)]
pub struct BrokerBuilder {
    cores: Option<String>,
    data_dir: Option<PathBuf>,
    file: Option<PathBuf>,
    open_files: Option<u32>,
    cgroup: Option<PathBuf>,
    settings: Vec<(String, String)>,
    env: Vec<(String, String)>,
}

impl BrokerBuilder {
    pub fn set(mut self, key: &str, value: impl ToString) -> Self {
        self.settings.push((key.to_owned(), value.to_string()));
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn cores(mut self, cores: impl ToString) -> Self {
        self.cores = Some(cores.to_string());
        self
    }

    /// Uses a directory that the caller owns.
    pub fn data_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.data_dir = Some(path.into());
        self
    }

    /// The hard limit.
    pub fn open_files(mut self, limit: u32) -> Self {
        self.open_files = Some(limit);
        self
    }

    /// The directory of a cgroup to start in.
    pub fn cgroup(mut self, directory: &Path) -> Self {
        self.cgroup = Some(directory.to_owned());
        self
    }

    /// A file of settings.
    pub fn file(mut self, path: PathBuf) -> Self {
        self.file = Some(path);
        self
    }

    /// Returns once the broker is ready.
    #[track_caller]
    pub fn start(self) -> Broker {
        let mut broker = self.build();
        broker.start_again();
        broker
    }

    /// A broker that is not running yet.
    pub fn build(self) -> Broker {
        let scratch = TempDir::with_prefix("hayase-test-").unwrap();
        Broker {
            binary: None,
            port: free_port(),
            data_dir: self.data_dir.unwrap_or_else(|| scratch.path().join("data")),
            cores: self.cores.unwrap_or_else(|| "2".to_owned()),
            file: self.file,
            open_files: self.open_files,
            cgroup: self.cgroup,
            settings: self.settings,
            security: ClientSecurity::default(),
            env: self.env,
            child: None,
            scratch,
        }
    }
}

/// A broker that is killed when dropped. If it panicked or ended by itself, the test then fails.
pub struct Broker {
    binary: Option<PathBuf>,
    port: ReservedPort,
    data_dir: PathBuf,
    cores: String,
    open_files: Option<u32>,
    cgroup: Option<PathBuf>,
    file: Option<PathBuf>,
    settings: Vec<(String, String)>,
    security: ClientSecurity,
    env: Vec<(String, String)>,
    child: Option<Child>,
    scratch: TempDir,
}

impl Broker {
    pub fn builder() -> BrokerBuilder {
        BrokerBuilder::default()
    }

    #[track_caller]
    pub fn start() -> Self {
        Self::builder().start()
    }

    #[track_caller]
    pub fn start_with(settings: &[(&str, &str)]) -> Self {
        let set = |builder: BrokerBuilder, (key, value): &(&str, &str)| builder.set(key, value);
        settings.iter().fold(Self::builder(), set).start()
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    pub fn is_running(&self) -> bool {
        self.child.is_some()
    }

    pub fn is_dedicated_controller(&self) -> bool {
        self.settings
            .iter()
            .any(|(key, value)| key == "process.roles" && value == "controller")
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().expect("the broker is running").id()
    }

    /// A new connection.
    #[track_caller]
    pub fn client(&self) -> Client {
        self.try_client().unwrap()
    }

    pub fn try_client(&self) -> std::io::Result<Client> {
        Client::try_connect_as(self.address(), &self.security)
    }

    #[track_caller]
    pub fn client_as(&self, security: &ClientSecurity) -> Client {
        Client::try_connect_as(self.address(), security).unwrap()
    }

    /// How [`Self::client`] connects from now on.
    pub fn connect_as(&mut self, security: ClientSecurity) {
        self.security = security;
    }

    /// What the broker has logged, over all its runs.
    pub fn stderr(&self) -> String {
        self.read("stderr")
    }

    /// What the latest run has printed.
    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    #[track_caller]
    pub fn wait_for_log(&self, needle: &str) {
        wait_until(&format!("{needle:?} in the log"), || {
            self.stderr().contains(needle)
        });
    }

    /// The most memory ever resident, without the binary. How much of that is mapped varies with the
    /// page cache.
    pub fn peak_memory_bytes(&self) -> usize {
        (self.memory_bytes("VmHWM")).saturating_sub(self.memory_bytes("RssFile"))
    }

    /// A size from `/proc/PID/status`, such as `RssAnon`.
    pub fn memory_bytes(&self, field: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace()
            .nth(1)
            .unwrap()
            .parse::<usize>()
            .unwrap()
            << 10
    }

    /// Changes a setting from the next start on.
    pub fn set(&mut self, key: &str, value: impl ToString) {
        self.settings.retain(|(existing, _)| existing != key);
        self.settings.push((key.to_owned(), value.to_string()));
    }

    /// Sets an environment variable from the next start on.
    pub fn set_env(&mut self, name: &str, value: &str) {
        self.env.push((name.to_owned(), value.to_owned()));
    }

    /// Changes `--cores` from the next start on.
    pub fn set_cores(&mut self, cores: impl ToString) {
        self.cores = cores.to_string();
    }

    /// Another build for the next start, or with `None` the one under test.
    pub fn set_binary(&mut self, binary: Option<PathBuf>) {
        self.binary = binary;
    }

    /// Changes `--data-dir` from the next start on.
    pub fn set_data_dir(&mut self, path: PathBuf) {
        self.data_dir = path;
    }

    /// Sends a signal by its name, such as `INT`.
    #[track_caller]
    pub fn signal(&self, name: &str) {
        signal(self.pid(), name);
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        let child = self.child.as_mut().expect("the broker is running");
        let status = wait_for("the broker to exit", || child.try_wait().unwrap());
        self.child = None;
        status
    }

    /// Sends SIGTERM, and expects a clean exit.
    #[track_caller]
    pub fn stop(&mut self) {
        self.signal("TERM");
        let status = self.wait_for_exit();
        assert!(status.success(), "the broker stopped with {status}");
    }

    /// `kill -9`.
    #[track_caller]
    pub fn kill(&mut self) {
        let mut child = self.child.take().expect("the broker is running");
        assert_eq!(
            child.try_wait().unwrap(),
            None,
            "the broker ended by itself"
        );
        child.kill().unwrap();
        child.wait().unwrap();
    }

    /// Stops cleanly and starts again.
    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.start_again();
    }

    #[track_caller]
    pub fn kill_and_restart(&mut self) {
        self.kill();
        self.start_again();
    }

    /// Starts a stopped broker on the same directory and port, and waits until it is ready.
    #[track_caller]
    pub fn start_again(&mut self) {
        if let Err(status) = self.try_start_again() {
            panic!("the broker ended with {status} before it was ready");
        }
    }

    /// Like [`Self::start_again`], for a start that may be refused.
    #[track_caller]
    pub fn try_start_again(&mut self) -> Result<(), ExitStatus> {
        self.spawn();
        self.wait_until_ready()
    }

    /// Starts a stopped broker, and does not wait for it.
    #[track_caller]
    pub fn spawn(&mut self) {
        assert!(self.child.is_none(), "the broker is still running");
        let binary = self.binary.as_deref().unwrap_or(BINARY.as_ref());
        let mut serve = ServeCommand::new(binary, &self.data_dir);
        if self.settings.iter().all(|(key, _)| key != "listeners") {
            serve = serve.listen(self.address());
        }
        if let Some(limit) = self.open_files {
            serve = serve.wrapped_in(&["prlimit", &format!("--nofile={limit}")]);
        }
        if let Some(cgroup) = &self.cgroup {
            let script = r#"echo $$ > "$0/cgroup.procs" && exec "$@""#;
            serve = serve.wrapped_in(&["sh", "-c", script, cgroup.to_str().unwrap()]);
        }
        let mut command = without_settings(serve.settings(self.settings.clone()).build());
        command.args(["--cores", &self.cores]).args(&self.file);
        command.envs(self.env.iter().cloned());
        let log = self.scratch.path().join("stderr");
        command.stderr(File::options().create(true).append(true).open(log).unwrap());
        command.stdout(File::create(self.scratch.path().join("stdout")).unwrap());
        self.child = Some(command.spawn().unwrap());
    }

    /// Fails if the broker ends instead.
    #[track_caller]
    pub fn wait_until_ready(&mut self) -> Result<(), ExitStatus> {
        wait_for("the broker to be ready", || {
            if reports_ready(&self.stdout()) {
                return Some(Ok(()));
            }
            let status = self.child.as_mut()?.try_wait().unwrap()?;
            self.child = None;
            Some(Err(status))
        })
    }

    fn read(&self, name: &str) -> String {
        let bytes = fs::read(self.scratch.path().join(name)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let mut ended = None;
        if let Some(mut child) = self.child.take() {
            ended = child.try_wait().ok().flatten();
            child.kill().and_then(|()| child.wait()).ok();
        }
        let log = self.stderr();
        if std::thread::panicking() {
            eprintln!("--- the log of the broker on {} ---\n{log}", self.address());
        } else {
            assert_eq!(ended, None, "the broker ended by itself:\n{log}");
            assert!(!log.contains("panicked at"), "the broker panicked:\n{log}");
        }
    }
}
