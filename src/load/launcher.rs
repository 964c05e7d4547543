//! The command line of a broker that runs as a child process, and the port kept for it.
//! `hayase dev`, `hayase bench` and the integration tests all start their brokers from here.

use std::ffi::OsString;
use std::fmt::Display;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::{Command, Stdio};

use socket2::{Domain, Socket, Type};

use crate::config::{environment, is_inherited};

/// Builds a `hayase serve` command.
pub struct ServeCommand {
    /// The program comes first.
    words: Vec<OsString>,
}

impl ServeCommand {
    pub fn new(binary: &Path, data_dir: &Path) -> Self {
        let (serve, flag) = ("serve".into(), "--data-dir".into());
        let words = vec![binary.into(), serve, flag, data_dir.into()];
        Self { words }
    }

    pub fn listen(mut self, address: SocketAddr) -> Self {
        self.words.push(format!("--listen={address}").into());
        self
    }

    /// Of two values for one key, the later wins.
    pub fn settings(
        mut self,
        pairs: impl IntoIterator<Item = (impl Display, impl Display)>,
    ) -> Self {
        let flag = |(key, value)| OsString::from(format!("--set={key}={value}"));
        self.words.extend(pairs.into_iter().map(flag));
        self
    }

    /// Puts a program that execs its last arguments, such as `prlimit`, in front of the command.
    #[cfg(feature = "unstable-internals")]
    pub fn wrapped_in(mut self, wrapper: &[impl AsRef<std::ffi::OsStr>]) -> Self {
        self.words.splice(..0, wrapper.iter().map(OsString::from));
        self
    }

    pub fn build(self) -> Command {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]).stdin(Stdio::null());
        let env = environment();
        for (name, _) in env.iter().filter(|(name, _)| !is_inherited(name, &env)) {
            command.env_remove(name);
        }
        command
    }
}

/// Whether a broker's standard output says that it serves clients.
pub fn reports_ready(stdout: &str) -> bool {
    stdout.starts_with("hayase ready on ")
}

/// A free loopback port. It is bound but not listening, so nothing else takes it while its broker is down.
pub struct ReservedPort {
    address: SocketAddr,
    _socket: Socket,
}

impl ReservedPort {
    pub fn new() -> io::Result<Self> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
        let address = socket.local_addr()?.as_socket();
        Ok(Self {
            address: address.ok_or(io::ErrorKind::AddrNotAvailable)?,
            _socket: socket,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}
