//! A TCP stream, accepted or outgoing, with or without TLS.
//!
//! Without TLS every call goes straight to the socket. With TLS, records are read and written many
//! at a time, in buffers that the shard's connections share. A connection keeps only its
//! read-ahead, about two records at most, and one send buffer while its peer is slow to read.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use futures_lite::{FutureExt, future};
use rustls::pki_types::CertificateDer;

use crate::runtime::{self, Socket};
use crate::security::Listener;
use crate::security::tls::{MAX_RECORD_BYTES, TlsSession};

/// Whole records, and few enough to stay in the CPU's cache between the copy and the cipher.
const CHUNK_BYTES: usize = 128 * 1024;
const SEALED_BYTES: usize = CHUNK_BYTES + MAX_RECORD_BYTES;
const KEPT_SEALING_BUFFERS: usize = 8;

thread_local! {
    /// Never borrowed across an await.
    static RECEIVED: RefCell<BytesMut> = RefCell::default();
    static SEALING: RefCell<Vec<Box<[u8]>>> = const { RefCell::new(Vec::new()) };
}

/// Only one task may use a stream, with one `send` at a time.
pub struct Stream {
    socket: Socket,
    tls: Option<Box<RefCell<TlsState>>>,
}

/// A stream on its way to another shard.
pub struct DetachedStream {
    pub socket: Arc<TcpStream>,
    pub tls: Option<Box<RefCell<TlsState>>>,
}

pub struct TlsState {
    session: TlsSession,
    /// Plaintext beyond what the last read asked for.
    surplus: BytesMut,
    /// Stays set if a send is cancelled or fails part-way, since the stream is then unusable.
    is_sending: bool,
}

impl Stream {
    /// Performs the server's side of the TLS handshake, if the listener has TLS.
    pub async fn accept(socket: Socket, listener: &Listener) -> io::Result<Self> {
        let session = listener.tls_server().map(TlsSession::server).transpose()?;
        Self::start(socket, session).await
    }

    /// Performs the client's side of the TLS handshake, with `listener` of the node at `host`.
    pub async fn dial(socket: Socket, listener: &Listener, host: &str) -> io::Result<Self> {
        let session = listener.tls_connector().map(|it| it.session(host));
        let stream = Self::start(socket, session.transpose()?).await?;
        let certificate = stream.peer_certificate();
        (listener.check_server_is_node(certificate.as_ref())).map_err(io::Error::other)?;
        Ok(stream)
    }

    pub fn without_tls(socket: Socket) -> Self {
        Self { socket, tls: None }
    }

    pub fn detach(self) -> DetachedStream {
        DetachedStream {
            socket: self.socket.detach(),
            tls: self.tls,
        }
    }

    /// From the parts of a [`DetachedStream`].
    pub fn attach(socket: Socket, tls: Option<Box<RefCell<TlsState>>>) -> Self {
        Self { socket, tls }
    }

    async fn start(socket: Socket, session: Option<TlsSession>) -> io::Result<Self> {
        let Some(session) = session else {
            return Ok(Self::without_tls(socket));
        };
        let mut tls = Box::new(RefCell::new(TlsState {
            session,
            surplus: BytesMut::new(),
            is_sending: false,
        }));
        tls.get_mut().handshake(&socket).await?;
        let tls = Some(tls);
        Ok(Self { socket, tls })
    }

    pub fn peer_certificate(&self) -> Option<CertificateDer<'static>> {
        self.tls.as_ref()?.borrow().session.peer_certificate()
    }

    /// The socket, if a file can be sent straight to it.
    pub fn unencrypted(&self) -> Option<&Socket> {
        self.tls.is_none().then_some(&self.socket)
    }

    /// The memory that a `send` holds while it waits.
    pub fn sending_bytes(&self) -> usize {
        usize::from(self.tls.is_some()) * SEALED_BYTES
    }

    fn has_read_ahead(&self) -> bool {
        let has = |tls: &TlsState| !tls.surplus.is_empty() || tls.session.has_ended();
        self.tls.as_ref().is_some_and(|tls| has(&tls.borrow()))
    }

    /// Completes when [`Stream::try_receive`] may return bytes. It can be spurious.
    pub async fn readable(&self) {
        if self.tls.is_some() {
            // A peer can send faster than we decrypt.
            runtime::yield_if_needed().await;
        }
        if !self.has_read_ahead() {
            self.socket.readable().await;
        }
    }

    /// As [`Stream::readable`], when the peer has announced `missing_bytes` more.
    pub async fn readable_for(&self, missing_bytes: usize) {
        let Some(tls) = &self.tls else {
            return self.socket.readable_for(missing_bytes).await;
        };
        if !self.has_read_ahead() {
            // Records are longer than their data, so at least this much is still to come.
            let to_come = missing_bytes.saturating_sub(tls.borrow().session.held().len());
            self.socket.readable_for(to_come).await;
        }
        runtime::yield_if_needed().await;
    }

    /// As [`Stream::readable`], but never spurious.
    pub async fn has_input(&self) {
        if !self.has_read_ahead() {
            self.socket.has_input().await;
        }
    }

    /// Completes when the peer has closed its sending side.
    pub async fn hung_up(&self) {
        self.socket.hung_up().await;
    }

    /// Appends at most `limit` bytes to `buffer`, within its capacity, and returns how many: zero
    /// if none have arrived. The end of the stream is `UnexpectedEof`.
    pub fn try_receive(&self, buffer: &mut BytesMut, limit: usize) -> io::Result<usize> {
        match &self.tls {
            None => self.socket.try_receive(buffer, limit),
            Some(tls) => tls.borrow_mut().receive(&self.socket, buffer, limit),
        }
    }

    /// Sends all of `bytes`. With `more`, the kernel waits for what follows to fill its packet.
    pub async fn send(&self, bytes: &[u8], more: bool) -> io::Result<()> {
        match &self.tls {
            None => self.socket.send(bytes, more).await,
            Some(_) if bytes.is_empty() => Ok(()),
            Some(tls) => Box::pin(self.send_sealed(tls, bytes, more)).await,
        }
    }

    async fn send_sealed(
        &self,
        tls: &RefCell<TlsState>,
        bytes: &[u8],
        more: bool,
    ) -> io::Result<()> {
        if std::mem::replace(&mut tls.borrow_mut().is_sending, true) {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let mut chunks = bytes.chunks(CHUNK_BYTES).peekable();
        while let Some(chunk) = chunks.next() {
            let kept = SEALING.with_borrow_mut(Vec::pop);
            let mut buffer = kept.unwrap_or_else(|| vec![0; SEALED_BYTES].into());
            let length = tls.borrow_mut().session.seal(chunk, &mut buffer)?;
            let more = more || chunks.peek().is_some();
            self.socket.send(&buffer[..length], more).await?;
            SEALING.with_borrow_mut(|kept| {
                if kept.len() < KEPT_SEALING_BUFFERS {
                    kept.push(buffer);
                }
            });
            if more {
                runtime::yield_if_needed().await;
            }
        }
        tls.borrow_mut().is_sending = false;
        Ok(())
    }

    /// Sends TLS `close_notify`, if that would not block.
    pub async fn send_close_notify(&self) {
        let mut record = [0; 128];
        let tls = self.tls.as_ref().filter(|tls| !tls.borrow().is_sending);
        let sealed = tls.map(|tls| tls.borrow_mut().session.seal_close_notify(&mut record));
        if let Some(Ok(length)) = sealed {
            let record = record[..length].to_vec();
            future::poll_once(self.socket.send(&record, false)).await;
        }
    }
}

impl TlsState {
    async fn handshake(&mut self, socket: &Socket) -> io::Result<()> {
        let mut outcome = self.session.open(&mut [], &mut |_| {});
        loop {
            // After a failure this is the alert that tells the peer why.
            let sent = socket.send(&self.session.take_output(), false).await;
            outcome.and(sent)?;
            if !self.session.is_handshaking() {
                return Ok(());
            }
            socket.readable().await;
            runtime::yield_if_needed().await;
            outcome = self.read(socket, &mut BytesMut::new(), 0);
        }
    }

    fn receive(&mut self, socket: &Socket, to: &mut BytesMut, limit: usize) -> io::Result<usize> {
        let (before, kept) = (to.len(), self.surplus.len().min(limit));
        to.extend_from_slice(&self.surplus[..kept]);
        self.surplus.advance(kept);
        if self.surplus.is_empty() {
            self.surplus = BytesMut::new();
        }
        // Return buffered plaintext first, so that a later error or end of stream cannot hide it.
        if kept == 0 {
            self.read(socket, to, limit)?;
        }
        Ok(to.len() - before)
    }

    /// Reads the socket once. Plaintext beyond `limit` goes to `surplus`.
    fn read(&mut self, socket: &Socket, to: &mut BytesMut, mut limit: usize) -> io::Result<()> {
        if self.session.has_ended() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        RECEIVED.with_borrow_mut(|received| {
            let wanted = limit.min(2 * CHUNK_BYTES) + MAX_RECORD_BYTES;
            received.clear();
            received.extend_from_slice(self.session.held());
            received.reserve(wanted);
            if socket.try_receive(received, wanted)? == 0 {
                return Ok(());
            }
            self.session.open(received, &mut |data| {
                let (asked_for, surplus) = data.split_at(data.len().min(limit));
                to.extend_from_slice(asked_for);
                limit -= asked_for.len();
                self.surplus.extend_from_slice(surplus);
            })
        })
    }
}

/// Fails with `TimedOut` if `work` takes longer than `limit`.
pub async fn with_timeout<T>(
    limit: Duration,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let timed_out = async {
        runtime::sleep(limit).await;
        Err(ErrorKind::TimedOut.into())
    };
    work.or(timed_out).await
}
