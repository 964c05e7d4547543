//! TCP sockets. The driver reports readiness and a non-blocking system call moves the bytes, so an idle
//! connection holds no buffer.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::task::ready;
use std::time::Duration;

use bytes::BytesMut;
use futures_lite::FutureExt;
use io_uring::opcode;
use io_uring::types::Fd;
use socket2::{Domain, SockRef, Type};

use super::driver::Watch;
use super::ring;

/// With less than this still to come, setting and resetting `SO_RCVLOWAT` costs more than the
/// wake-ups that it saves.
const LOW_WATER_MIN_BYTES: usize = 128 * 1024;
const LOW_WATER_MAX_BYTES: usize = 1 << 20;
/// After this, whatever has arrived is read, so that a slow sender is seen to make progress.
const LOW_WATER_TIMEOUT: Duration = Duration::from_millis(20);

/// A listening socket.
pub struct Acceptor {
    // Declared first, so that it is dropped before the descriptor is closed.
    watch: Watch,
    listener: TcpListener,
}

impl Acceptor {
    pub fn new(listener: TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self {
            watch: Watch::registered(listener.as_raw_fd())?,
            listener,
        })
    }

    /// The next connection, which any shard may turn into a [`Socket`].
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        loop {
            match self.listener.accept() {
                Err(error) if would_block(&error) => poll_fn(|cx| self.watch.poll_events(cx)).await,
                result => return result,
            };
        }
    }
}

/// A socket's byte counts, which another task can read.
#[derive(Default)]
pub struct Traffic {
    pub received_bytes: Cell<u64>,
    pub sent_bytes: Cell<u64>,
}

/// A connection. One task reads it and writes it.
pub struct Socket {
    // Declared first, so that it is dropped before the descriptor is closed.
    watch: Watch,
    pub(super) stream: Arc<TcpStream>,
    /// False after a short read has emptied the receive queue. This saves a read that gets `EAGAIN`.
    maybe_readable: Cell<bool>,
    hung_up: Cell<bool>,
    /// `SO_RCVLOWAT`: the kernel reports no readiness until this much has arrived.
    low_water_bytes: Cell<usize>,
    pub traffic: Rc<Traffic>,
}

impl Socket {
    pub fn new(stream: impl Into<Arc<TcpStream>>) -> io::Result<Self> {
        let stream = stream.into();
        stream.set_nodelay(true)?;
        SockRef::from(&*stream).set_keepalive(true)?;
        Self::watching(stream)
    }

    /// One end of a socket pair. Every call on a socket works for those too.
    pub fn local(stream: UnixStream) -> io::Result<Self> {
        Self::watching(Arc::new(OwnedFd::from(stream).into()))
    }

    fn watching(stream: Arc<TcpStream>) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self {
            watch: Watch::new(stream.as_raw_fd()),
            stream,
            maybe_readable: Cell::new(false),
            hung_up: Cell::new(false),
            low_water_bytes: Cell::new(1),
            traffic: Rc::default(),
        })
    }

    /// Leaves this shard. [`Socket::new`] takes the connection up on another.
    pub fn detach(self) -> Arc<TcpStream> {
        self.set_low_water(1);
        self.stream
    }

    /// Tries the host's addresses in turn, each for at most `timeout`.
    pub async fn connect(host: &str, port: u16, timeout: Duration) -> io::Result<Self> {
        let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in resolve(host, port).await? {
            let timed_out = async {
                super::sleep(timeout).await;
                Err(io::ErrorKind::TimedOut.into())
            };
            result = Self::connect_to(address).or(timed_out).await;
            if result.is_ok() {
                break;
            }
        }
        result
    }

    async fn connect_to(address: SocketAddr) -> io::Result<Self> {
        let raw = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        let socket = Self::new(TcpStream::from(raw))?;
        let stream = &*socket.stream;
        match SockRef::from(stream).connect(&address.into()) {
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => {}
            result => result?,
        }
        socket.writable().await?;
        if let Some(error) = stream.take_error()? {
            return Err(error);
        }
        // TCP self-connect: with no listener on a local port, the kernel can pick it as the source port.
        if stream.local_addr()? == address {
            SockRef::from(stream).set_linger(Some(Duration::ZERO))?;
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(socket)
    }

    async fn wait_until(&self, condition: impl Fn() -> bool) {
        poll_fn(|cx| {
            while !condition() {
                let events = ready!(self.watch.poll_events(cx));
                let end = (libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR) as u32;
                self.maybe_readable.set(true);
                self.hung_up.set(self.hung_up.get() || events & end != 0);
            }
            ().into()
        })
        .await;
    }

    /// Completes when [`Socket::try_receive`] may return bytes or the end of the stream.
    pub async fn readable(&self) {
        if !self.may_have_input() {
            self.set_low_water(1);
            self.wait_until(|| self.may_have_input()).await;
        }
    }

    /// As [`Socket::readable`], when `missing_bytes` of a frame are still to come. It raises
    /// `SO_RCVLOWAT`, so that the shard is woken once for many packets.
    pub async fn readable_for(&self, missing_bytes: usize) {
        if missing_bytes >= LOW_WATER_MIN_BYTES && !self.may_have_input() {
            self.set_low_water(missing_bytes.min(LOW_WATER_MAX_BYTES));
            let arrived = self.wait_until(|| self.may_have_input());
            arrived.or(super::sleep(LOW_WATER_TIMEOUT)).await;
        }
        self.readable().await;
    }

    fn may_have_input(&self) -> bool {
        self.maybe_readable.get() || self.hung_up.get()
    }

    /// If that much has already arrived, the kernel reports readiness at once.
    fn set_low_water(&self, bytes: usize) {
        if self.low_water_bytes.get() == bytes {
            return;
        }
        let (fd, value) = (self.stream.as_raw_fd(), bytes as libc::c_int);
        let (at, size) = ((&raw const value).cast(), size_of_val(&value) as u32);
        // SAFETY: `at` points to `size` bytes, which the call only reads.
        if unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, at, size) } == 0 {
            self.low_water_bytes.set(bytes);
        }
    }

    /// As [`Socket::readable`], but confirmed by a peek, so never spurious.
    pub async fn has_input(&self) {
        loop {
            self.readable().await;
            match self.stream.peek(&mut [0]) {
                Err(error) if would_block(&error) && !self.hung_up.get() => {
                    self.maybe_readable.set(false);
                }
                _ => return,
            }
        }
    }

    /// Completes when the peer has closed its sending side, or the connection has failed.
    pub async fn hung_up(&self) {
        self.wait_until(|| self.hung_up.get()).await;
    }

    /// Appends at most `limit` bytes to `buffer`, within its capacity, and returns how many: zero if
    /// none have arrived. The end of the stream is `UnexpectedEof`.
    pub fn try_receive(&self, buffer: &mut BytesMut, limit: usize) -> io::Result<usize> {
        let spare = &mut buffer.spare_capacity_mut()[..limit];
        let received = match SockRef::from(&*self.stream).recv(spare) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if would_block(&error) => 0,
            result => result?,
        };
        // SAFETY: the kernel has filled that many bytes of the spare capacity.
        unsafe { buffer.set_len(buffer.len() + received) };
        self.maybe_readable.set(received == limit);
        (self.traffic.received_bytes).update(|sum| sum + received as u64);
        Ok(received)
    }

    /// Sends all of `bytes`. `more` sets `MSG_MORE`, so the kernel holds back a partial packet.
    pub async fn send(&self, mut bytes: &[u8], more: bool) -> io::Result<()> {
        while !bytes.is_empty() {
            match SockRef::from(&*self.stream).send_with_flags(bytes, send_flags(more)) {
                Ok(sent) => {
                    self.traffic.sent_bytes.update(|sum| sum + sent as u64);
                    bytes = &bytes[sent..];
                }
                Err(error) if would_block(&error) => self.writable().await?,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Call only once a send has been refused or cut short, or a connect has begun.
    pub(super) async fn writable(&self) -> io::Result<()> {
        if let Watch::Epoll(watch) = &self.watch {
            poll_fn(|cx| watch.poll_writable(cx)).await;
            return Ok(());
        }
        let fd = Fd(self.stream.as_raw_fd());
        let entry = opcode::PollAdd::new(fd, libc::POLLOUT as u32).build();
        // SAFETY: the operation holds the socket, and points to no memory.
        let events = unsafe { ring::submit(entry, self.stream.clone()) }
            .await
            .0?;
        // io_uring completes any poll of a half-closed socket at once. The sleep avoids a busy loop.
        if events & (libc::POLLOUT | libc::POLLERR | libc::POLLHUP) as usize == 0 {
            super::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }
}

/// A DNS look-up gets a thread of its own, since it can take many seconds.
async fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    if let Ok(address) = host.parse() {
        return Ok(vec![SocketAddr::new(address, port)]);
    }
    let (name, (reply, answer)) = ((host.to_owned(), port), super::reply());
    std::thread::Builder::new()
        .name("hayase-resolve".into())
        .spawn(move || reply.send(name.to_socket_addrs().map(Vec::from_iter)))?;
    answer.await.unwrap_or(Ok(Vec::new()))
}

pub(super) fn send_flags(more: bool) -> libc::c_int {
    libc::MSG_NOSIGNAL | if more { libc::MSG_MORE } else { 0 }
}

pub(super) fn would_block(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}
