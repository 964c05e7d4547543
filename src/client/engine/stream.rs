//! A non-blocking socket, with or without TLS.
//!
//! Both kinds keep two properties of a plain socket: a short read means that no more data has
//! arrived, and bytes count as written only once the kernel has them.

use std::io::{self, IoSlice, Read, Write};
use std::ops::Range;

use mio::net::TcpStream;
use rustls::ClientConnection;

/// rustls would ask the socket for 4 KiB at a time. Our buffer grows while reads fill it.
const FIRST_READ_BYTES: usize = 8 << 10;
const LARGEST_READ_BYTES: usize = 128 << 10;
/// Large enough to spread the cost of a call, and small enough to be sent from the cache.
const LARGEST_WRITE_BYTES: usize = 256 << 10;
/// How a record that holds an alert starts.
const TLS_ALERT: [u8; 2] = [21, 3];

pub(super) struct ClientStream {
    pub tcp: TcpStream,
    tls: Option<Box<ClientTls>>,
}

struct ClientTls {
    session: ClientConnection,
    received: Vec<u8>,
    /// The part of `received` that the session has not seen.
    unseen: Range<usize>,
    /// Bytes of the caller's that are encrypted and not all sent.
    taken_bytes: usize,
}

impl ClientStream {
    pub fn new(tcp: TcpStream, session: Option<ClientConnection>) -> Self {
        let tls = session.map(|mut session| {
            session.set_buffer_limit(Some(LARGEST_WRITE_BYTES));
            Box::new(ClientTls {
                session,
                received: vec![0; FIRST_READ_BYTES],
                unseen: 0..0,
                taken_bytes: 0,
            })
        });
        Self { tcp, tls }
    }

    pub fn is_handshaking(&self) -> bool {
        (self.tls.as_ref()).is_some_and(|tls| tls.session.is_handshaking())
    }

    /// Whether the peer answered a plaintext request with a TLS alert.
    pub fn has_unexpected_alert(&self) -> bool {
        let mut start = [0; 2];
        self.tls.is_none() && self.tcp.peek(&mut start).is_ok() && start == TLS_ALERT
    }
}

impl Read for ClientStream {
    /// A failure of TLS is an error that holds a [`rustls::Error`].
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            None => self.tcp.read(room),
            Some(tls) => tls.read(&mut self.tcp, room),
        }
    }
}

/// After an error the same bytes must be offered again, as some may be on their way.
impl Write for ClientStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.tls {
            None => self.tcp.write(bytes),
            Some(tls) => tls.write(&mut self.tcp, &[IoSlice::new(bytes)]),
        }
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match &mut self.tls {
            None => self.tcp.write_vectored(slices),
            Some(tls) => tls.write(&mut self.tcp, slices),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl ClientTls {
    fn read(&mut self, tcp: &mut TcpStream, room: &mut [u8]) -> io::Result<usize> {
        let (mut filled, mut is_drained) = (0, false);
        loop {
            match self.session.reader().read(&mut room[filled..]) {
                Ok(0) => return Ok(filled),
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
            if filled == room.len() || (self.unseen.is_empty() && is_drained && filled > 0) {
                return Ok(filled);
            }
            if self.unseen.is_empty() {
                if self.unseen.end == self.received.len() {
                    let doubled = 2 * self.received.len();
                    self.received.resize(doubled.min(LARGEST_READ_BYTES), 0);
                }
                match tcp.read(&mut self.received) {
                    Ok(0) => return Ok(filled),
                    Ok(count) => self.unseen = 0..count,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    // A socket that has failed reads as ended from then on.
                    Err(_) if filled > 0 => return Ok(filled),
                    Err(error) => return Err(error),
                }
                is_drained = self.unseen.end < self.received.len();
            }
            let mut unseen = &self.received[self.unseen.clone()];
            self.unseen.start += self.session.read_tls(&mut unseen)?;
            if let Err(error) = self.session.process_new_packets() {
                // The alert tells the broker's log why this client left.
                let _ = self.send(tcp);
                return Err(io::Error::other(error));
            }
        }
    }

    fn write(&mut self, tcp: &mut TcpStream, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.taken_bytes == 0 && !self.session.is_handshaking() {
            self.taken_bytes = self.session.writer().write_vectored(slices)?;
        }
        self.send(tcp)?;
        match std::mem::take(&mut self.taken_bytes) {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            sent => Ok(sent),
        }
    }

    fn send(&mut self, tcp: &mut TcpStream) -> io::Result<()> {
        while self.session.wants_write() {
            if self.session.write_tls(tcp)? == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
        }
        Ok(())
    }
}
