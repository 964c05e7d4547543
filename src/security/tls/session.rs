//! One TLS connection that works in its caller's buffers, and so holds none while it is idle.

use std::io;
use std::sync::Arc;

use rustls::client::{ClientConnectionData, UnbufferedClientConnection};
use rustls::pki_types::CertificateDer;
use rustls::server::{Acceptor, ServerConnectionData, UnbufferedServerConnection};
use rustls::unbuffered::{ConnectionState, EncodeError, EncodeTlsData, UnbufferedStatus};
use rustls::{CommonState, NamedGroup, ServerConfig};

use super::{TlsServer, explain};

/// The largest record on the wire that any cipher here makes.
pub const MAX_RECORD_BYTES: usize = (16 << 10) + 256 + 5;
/// A handshake message may span records. Java has the same limit for one.
const MAX_HELD_BYTES: usize = 32 << 10;

enum TlsConnection {
    Client(UnbufferedClientConnection),
    Server(UnbufferedServerConnection),
}

impl TlsConnection {
    fn server(config: Arc<ServerConfig>) -> io::Result<Self> {
        (UnbufferedServerConnection::new(config).map(Self::Server)).map_err(io::Error::other)
    }
}

/// rustls has the same method on both kinds of connection, but no trait for it.
trait UnbufferedConnection: std::ops::Deref<Target: std::ops::Deref<Target = CommonState>> {
    type Data;
    fn process<'c, 'i>(&'c mut self, bytes: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data>;
}

impl UnbufferedConnection for UnbufferedClientConnection {
    type Data = ClientConnectionData;
    fn process<'c, 'i>(&'c mut self, bytes: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data> {
        self.process_tls_records(bytes)
    }
}

impl UnbufferedConnection for UnbufferedServerConnection {
    type Data = ServerConnectionData;
    fn process<'c, 'i>(&'c mut self, bytes: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data> {
        self.process_tls_records(bytes)
    }
}

pub struct TlsSession {
    connection: TlsConnection,
    awaited_hello: Option<Box<AwaitedHello>>,
    processor: RecordProcessor,
    /// Received bytes that do not yet form a whole record or a whole handshake message.
    held: Vec<u8>,
}

/// A server reads the whole ClientHello once by itself, to choose its configuration.
struct AwaitedHello {
    acceptor: Acceptor,
    /// How many of the held bytes the acceptor has.
    read_bytes: usize,
    with_p384: Arc<ServerConfig>,
}

#[derive(Default)]
struct RecordProcessor {
    /// Handshake and alert records, which must be sent before any further data.
    to_send: Vec<u8>,
    has_ended: bool,
    has_failed: bool,
}

/// What to encrypt once all input has been processed.
enum Seal<'a> {
    Nothing,
    Data(&'a [u8], &'a mut [u8]),
    CloseNotify(&'a mut [u8]),
}

impl TlsSession {
    pub fn server(server: TlsServer) -> io::Result<Self> {
        Ok(Self {
            awaited_hello: Some(Box::new(AwaitedHello {
                acceptor: Acceptor::default(),
                read_bytes: 0,
                with_p384: server.with_p384,
            })),
            ..Self::new(TlsConnection::server(server.usual)?)
        })
    }

    pub(super) fn client(connection: UnbufferedClientConnection) -> Self {
        Self::new(TlsConnection::Client(connection))
    }

    fn new(connection: TlsConnection) -> Self {
        Self {
            connection,
            awaited_hello: None,
            processor: RecordProcessor::default(),
            held: Vec::new(),
        }
    }

    pub(super) fn common(&self) -> &CommonState {
        match &self.connection {
            TlsConnection::Client(connection) => connection,
            TlsConnection::Server(connection) => connection,
        }
    }

    pub fn is_handshaking(&self) -> bool {
        self.common().is_handshaking()
    }

    /// Whether the peer has sent close_notify.
    pub fn has_ended(&self) -> bool {
        self.processor.has_ended
    }

    pub fn peer_certificate(&self) -> Option<CertificateDer<'static>> {
        self.common().peer_certificates()?.first().cloned()
    }

    /// The handshake's next flight, or after a failure the alert that says why.
    pub fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.processor.to_send)
    }

    /// The bytes that the caller must put in front of new input for [`Self::open`].
    pub fn held(&self) -> &[u8] {
        &self.held
    }

    /// Decrypts the whole records in `bytes` in place, and hands their data to `deliver`.
    pub fn open(&mut self, bytes: &mut [u8], deliver: &mut dyn FnMut(&[u8])) -> io::Result<()> {
        let used = match self.choose_config(bytes)? {
            true => self.run(bytes, deliver, Seal::Nothing)?.0,
            false => 0,
        };
        self.held = bytes[used..].to_vec();
        if self.held.len() + self.processor.to_send.len() > MAX_HELD_BYTES {
            self.processor.has_failed = true;
            return Err(failure("TLS failed: a handshake message is too large"));
        }
        Ok(())
    }

    /// False while a server needs more of the ClientHello for that.
    fn choose_config(&mut self, bytes: &[u8]) -> io::Result<bool> {
        let Some(hello) = &mut self.awaited_hello else {
            return Ok(true);
        };
        let mut bytes = &bytes[std::mem::replace(&mut hello.read_bytes, bytes.len())..];
        let is_usual = |it: &_| matches!(it, NamedGroup::X25519 | NamedGroup::secp256r1);
        let needs_p384 = loop {
            if bytes.is_empty() {
                return Ok(false);
            }
            match (hello.acceptor.read_tls(&mut bytes), hello.acceptor.accept()) {
                (Ok(_), Ok(None)) => {}
                (_, Ok(Some(accepted))) => {
                    let groups = accepted.client_hello().named_groups();
                    break groups.is_some_and(|groups| !groups.iter().any(is_usual));
                }
                // The connection meets the same error, and reports it.
                _ => break false,
            }
        };
        if needs_p384 {
            self.connection = TlsConnection::server(hello.with_p384.clone())?;
        }
        self.awaited_hello = None;
        Ok(true)
    }

    /// Encrypts `data` into `out`, which needs one record's size to spare. Returns the bytes
    /// written.
    pub fn seal(&mut self, data: &[u8], out: &mut [u8]) -> io::Result<usize> {
        self.finish(Seal::Data(data, out))
    }

    /// Like [`Self::seal`], for the close_notify alert.
    pub fn seal_close_notify(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.finish(Seal::CloseNotify(out))
    }

    fn finish(&mut self, seal: Seal<'_>) -> io::Result<usize> {
        // rustls allows a write only after it has processed the input again, which holds no whole
        // record.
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
        if self.processor.has_failed {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let result = match &mut self.connection {
            TlsConnection::Client(side) => self.processor.run(side, bytes, deliver, seal),
            TlsConnection::Server(side) => self.processor.run(side, bytes, deliver, seal),
        };
        self.processor.has_failed = result.is_err();
        result
    }
}

impl RecordProcessor {
    /// Returns how many of `bytes` were consumed, and how many bytes were encrypted into the
    /// output.
    fn run(
        &mut self,
        side: &mut impl UnbufferedConnection,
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
                        Seal::CloseNotify(out) => (None, out),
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
