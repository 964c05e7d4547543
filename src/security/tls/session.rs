//! One TLS connection that works in its caller's buffers, and so holds none while it is idle.

use std::io;
use std::sync::Arc;

use rustls::client::{ClientConnectionData, UnbufferedClientConnection};
use rustls::pki_types::CertificateDer;
use rustls::server::{ServerConnectionData, UnbufferedServerConnection};
use rustls::unbuffered::{ConnectionState, EncodeError, EncodeTlsData, UnbufferedStatus};
use rustls::{CommonState, ServerConfig};

use super::explain;

/// The largest record on the wire that any cipher here makes.
pub const MAX_RECORD_BYTES: usize = (16 << 10) + 256 + 5;
/// A handshake message may span records. Java has the same limit for one.
const MAX_HELD_BYTES: usize = 32 << 10;

enum Connection {
    Client(UnbufferedClientConnection),
    Server(UnbufferedServerConnection),
}

/// rustls has the same method on both kinds of connection, but no trait for it.
trait Side: std::ops::Deref<Target: std::ops::Deref<Target = CommonState>> {
    type Data;
    fn process<'c, 'i>(&'c mut self, bytes: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data>;
}

impl Side for UnbufferedClientConnection {
    type Data = ClientConnectionData;
    fn process<'c, 'i>(&'c mut self, bytes: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data> {
        self.process_tls_records(bytes)
    }
}

impl Side for UnbufferedServerConnection {
    type Data = ServerConnectionData;
    fn process<'c, 'i>(&'c mut self, bytes: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data> {
        self.process_tls_records(bytes)
    }
}

pub struct TlsSession {
    connection: Connection,
    progress: Progress,
    /// Received, and not yet a whole record or a whole handshake message.
    held: Vec<u8>,
}

#[derive(Default)]
struct Progress {
    /// Records of TLS's own, which must go out before the next that are sealed.
    to_send: Vec<u8>,
    has_ended: bool,
    has_failed: bool,
}

/// What to seal once all input has been dealt with.
enum Seal<'a> {
    Nothing,
    Data(&'a [u8], &'a mut [u8]),
    Farewell(&'a mut [u8]),
}

impl TlsSession {
    pub fn server(config: Arc<ServerConfig>) -> io::Result<Self> {
        let connection = UnbufferedServerConnection::new(config).map_err(io::Error::other)?;
        Ok(Self::new(Connection::Server(connection)))
    }

    pub(super) fn client(connection: UnbufferedClientConnection) -> Self {
        Self::new(Connection::Client(connection))
    }

    fn new(connection: Connection) -> Self {
        Self {
            connection,
            progress: Progress::default(),
            held: Vec::new(),
        }
    }

    fn common(&self) -> &CommonState {
        match &self.connection {
            Connection::Client(connection) => connection,
            Connection::Server(connection) => connection,
        }
    }

    pub fn is_handshaking(&self) -> bool {
        self.common().is_handshaking()
    }

    /// Whether the peer has said that it will send no more.
    pub fn has_ended(&self) -> bool {
        self.progress.has_ended
    }

    pub fn peer_certificate(&self) -> Option<CertificateDer<'static>> {
        self.common().peer_certificates()?.first().cloned()
    }

    /// The handshake's next flight, or after a failure the alert that says why.
    pub fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.progress.to_send)
    }

    /// The bytes that must stand in front of the new ones that [`Self::open`] is given.
    pub fn held(&self) -> &[u8] {
        &self.held
    }

    /// Decrypts the whole records in `bytes` in place, and hands their data to `deliver`.
    pub fn open(&mut self, bytes: &mut [u8], deliver: &mut dyn FnMut(&[u8])) -> io::Result<()> {
        let (used, _) = self.run(bytes, deliver, Seal::Nothing)?;
        self.held = bytes[used..].to_vec();
        if self.held.len() + self.progress.to_send.len() > MAX_HELD_BYTES {
            self.progress.has_failed = true;
            return Err(failure("TLS failed: a handshake message is too large"));
        }
        Ok(())
    }

    /// Encrypts `data` into `out`, which needs a record's room to spare, and says how much it filled.
    pub fn seal(&mut self, data: &[u8], out: &mut [u8]) -> io::Result<usize> {
        self.finish(Seal::Data(data, out))
    }

    /// Like [`Self::seal`], for the record that says that no more will come.
    pub fn seal_close_notify(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.finish(Seal::Farewell(out))
    }

    fn finish(&mut self, seal: Seal<'_>) -> io::Result<usize> {
        // rustls lets us write only after it has looked at the input again, where nothing is whole.
        let mut held = std::mem::take(&mut self.held);
        let (used, filled) = self.run(&mut held, &mut |_| {}, seal)?;
        held.drain(..used);
        self.held = held;
        Ok(filled)
    }

    fn run(
        &mut self,
        bytes: &mut [u8],
        deliver: &mut dyn FnMut(&[u8]),
        seal: Seal<'_>,
    ) -> io::Result<(usize, usize)> {
        if self.progress.has_failed {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let result = match &mut self.connection {
            Connection::Client(side) => self.progress.run(side, bytes, deliver, seal),
            Connection::Server(side) => self.progress.run(side, bytes, deliver, seal),
        };
        self.progress.has_failed = result.is_err();
        result
    }
}

impl Progress {
    /// Returns how much of `bytes` is used up, and how much was sealed.
    fn run(
        &mut self,
        side: &mut impl Side,
        bytes: &mut [u8],
        deliver: &mut dyn FnMut(&[u8]),
        seal: Seal<'_>,
    ) -> io::Result<(usize, usize)> {
        let mut used = 0;
        let error = loop {
            let UnbufferedStatus { discard, state } = side.process(&mut bytes[used..]);
            used += discard;
            match state {
                Ok(ConnectionState::ReadTraffic(mut traffic)) => {
                    while let Some(record) = traffic.next_record() {
                        let record = record.map_err(|error| failure(explain(&error)))?;
                        used += record.discard;
                        deliver(record.payload);
                    }
                }
                Ok(ConnectionState::EncodeTlsData(record)) => self.queue(record)?,
                Ok(ConnectionState::TransmitTlsData(queued)) => queued.done(),
                Ok(ConnectionState::PeerClosed) => self.has_ended = true,
                Ok(ConnectionState::WriteTraffic(mut traffic)) => {
                    let (data, out) = match seal {
                        Seal::Nothing => return Ok((used, 0)),
                        Seal::Data(data, out) => (Some(data), out),
                        Seal::Farewell(out) => (None, out),
                    };
                    let first = std::mem::take(&mut self.to_send);
                    let split = out.split_at_mut_checked(first.len());
                    let (front, out) = split.ok_or(io::ErrorKind::OutOfMemory)?;
                    front.copy_from_slice(&first);
                    let sealed = match data {
                        Some(data) => traffic.encrypt(data, out),
                        None => traffic.queue_close_notify(out),
                    };
                    return Ok((used, first.len() + sealed.map_err(failure)?));
                }
                Ok(ConnectionState::BlockedHandshake) if matches!(seal, Seal::Nothing) => {
                    return Ok((used, 0));
                }
                Ok(_) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Err(error) => break error,
            }
        };
        while side.wants_write() {
            match side.process(&mut []).state {
                Ok(ConnectionState::EncodeTlsData(alert)) => self.queue(alert)?,
                _ => break,
            }
        }
        Err(failure(explain(&error)))
    }

    fn queue<Data>(&mut self, mut record: EncodeTlsData<'_, Data>) -> io::Result<()> {
        if let Err(EncodeError::InsufficientSize(wanted)) = record.encode(&mut []) {
            let start = self.to_send.len();
            self.to_send.resize(start + wanted.required_size, 0);
            (record.encode(&mut self.to_send[start..])).map_err(failure)?;
        }
        Ok(())
    }
}

fn failure(problem: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.to_string())
}
