//! A connection to another broker. It carries one request at a time, and receives responses into
//! the shard's pooled buffers.
//!
//! A leader completes a follower's parked Fetch as soon as the next request begins to arrive. So to
//! add a partition without waiting, the follower sends that request's first byte early. The byte is
//! the top of the length prefix, and so always 0.

use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes, BytesMut};
use futures_lite::FutureExt;
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use kafka_protocol::protocol::Request;

use crate::config::Endpoint;
use crate::protocol::Guarded;
use crate::protocol::frame::{self, LENGTH_BYTES};
use crate::runtime::{self, Permit, Semaphore, Socket};
use crate::security::Listener;
use crate::security::sasl::{ClientLogin, Login, LoginRequest};
use crate::server::limits::{BufferPool, PooledBuffer};
use crate::server::stream::{self, Stream};

/// The client id that brokers use with each other.
pub const PEER_CLIENT_ID: &str = "hayase-broker";
/// The first version with the follower's broker epoch.
pub const FETCH_VERSION: i16 = 15;
/// A response of up to this size needs one read. Of a larger one, up to this much is copied.
const FIRST_READ_BYTES: usize = 4096;
/// Long enough for one retransmission of the SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct PeerConnection {
    stream: Stream,
    buffers: Rc<BufferPool>,
    request: BytesMut,
    correlation_id: i32,
    /// Whether the first byte of the next request has already been sent.
    has_sent_first_byte: bool,
    /// How long the other broker may stay silent.
    timeout: Duration,
    /// Small until the login has succeeded.
    max_response_bytes: usize,
    /// When to repeat the SASL login.
    renewal: Option<(Instant, Login)>,
}

impl PeerConnection {
    /// Connects, and performs the TLS handshake and SASL login that `listener` requires.
    pub(super) async fn connect(
        listener: &Listener,
        buffers: Rc<BufferPool>,
        endpoint: &Endpoint,
        timeout: Duration,
    ) -> io::Result<Self> {
        let socket = Socket::connect(&endpoint.host, endpoint.port, CONNECT_TIMEOUT).await?;
        let set_up = async {
            let mut connection = Self {
                stream: Stream::dial(socket, listener, &endpoint.host).await?,
                buffers,
                request: BytesMut::new(),
                correlation_id: 0,
                has_sent_first_byte: false,
                timeout,
                max_response_bytes: listener.settings.max_login_bytes,
                renewal: None,
            };
            if let Some(login) = &listener.login {
                connection.log_in(login).await?;
            }
            connection.max_response_bytes = usize::MAX;
            Ok(connection)
        };
        Box::pin(stream::with_timeout(
            listener.settings.setup_timeout,
            set_up,
        ))
        .await
    }

    async fn log_in(&mut self, login: &Login) -> io::Result<()> {
        let (mut state, first) = ClientLogin::start(login);
        let mut next = Some(first);
        while let Some(request) = next {
            let progress = match request {
                LoginRequest::Handshake(it) => state.handle_handshake(self.call(&it, 1).await?),
                LoginRequest::Authenticate(it) => {
                    state.handle_authenticate(self.call(&it, 2).await?)
                }
            };
            next = progress.map_err(|error| io::Error::other(format!("cannot log in: {error}")))?;
        }
        self.renewal = (state.renew_after()).map(|time| (Instant::now() + time, login.clone()));
        Ok(())
    }

    async fn renew_login_if_due(&mut self) -> io::Result<()> {
        match self.renewal.take_if(|(due, _)| *due <= Instant::now()) {
            Some((_, login)) => Box::pin(self.log_in(&login)).await,
            None => Ok(()),
        }
    }

    /// When `interrupt` completes, the leader is asked to respond with what it has. The response is
    /// received only after its permit has been acquired from `budget`.
    pub async fn fetch(
        &mut self,
        request: &FetchRequest,
        budget: &Semaphore,
        interrupt: impl Future<Output = ()>,
    ) -> io::Result<(FetchResponse, Permit)> {
        self.renew_login_if_due().await?;
        self.send(request, FETCH_VERSION).await?;
        let buffers = &self.buffers;
        let interrupted = async {
            interrupt.await;
            Ok(true)
        };
        // Readiness can be spurious, so keep a buffer only once bytes have arrived.
        let mut buffer = None;
        let first_bytes = async {
            loop {
                self.readable_for(1).await?;
                let mut taken = buffers.take(FIRST_READ_BYTES);
                if self
                    .stream
                    .try_receive(&mut taken.bytes, FIRST_READ_BYTES)?
                    > 0
                {
                    buffer = Some(taken);
                    return Ok::<_, io::Error>(false);
                }
                buffers.give_back(taken);
            }
        };
        if first_bytes.or(interrupted).await? {
            self.with_timeout(self.stream.send(&[0], false)).await?;
            self.has_sent_first_byte = true;
        }
        let mut buffer = buffer.unwrap_or_else(|| buffers.take(FIRST_READ_BYTES));
        let size = self.receive_size(&mut buffer).await?;
        let permit = budget.acquire(BufferPool::size_for(size)).await;
        let frame = self.receive_rest(buffer, size).await?;
        Ok((self.decode::<FetchRequest>(frame, FETCH_VERSION)?, permit))
    }

    /// For any request but Fetch.
    pub async fn call<R: Request<Response: Guarded>>(
        &mut self,
        request: &R,
        version: i16,
    ) -> io::Result<R::Response> {
        self.renew_login_if_due().await?;
        self.send(request, version).await?;
        let mut buffer = self.buffers.take(FIRST_READ_BYTES);
        let size = self.receive_size(&mut buffer).await?;
        self.decode::<R>(self.receive_rest(buffer, size).await?, version)
    }

    /// Completes when the other broker has closed the connection.
    pub async fn closed(&self) {
        self.stream.hung_up().await;
    }

    fn decode<R>(&self, frame: Bytes, version: i16) -> io::Result<R::Response>
    where
        R: Request<Response: Guarded>,
    {
        let decoded = frame::decode_response::<R>(frame, version);
        match decoded.map_err(io::Error::other)? {
            (id, response) if id == self.correlation_id => Ok(response),
            _ => Err(io::Error::other("it answered another request")),
        }
    }

    async fn send(&mut self, request: &impl Request, version: i16) -> io::Result<()> {
        self.correlation_id = self.correlation_id.wrapping_add(1);
        let (out, id) = (&mut self.request, self.correlation_id);
        out.clear();
        frame::encode_request(out, id, version, PEER_CLIENT_ID, request)
            .map_err(io::Error::other)?;
        let rest = match (
            std::mem::take(&mut self.has_sent_first_byte),
            &self.request[..],
        ) {
            (false, rest) | (true, [0, rest @ ..]) => rest,
            _ => return Err(io::Error::other("the request is too large")),
        };
        self.with_timeout(self.stream.send(rest, false)).await
    }

    /// Returns the next frame's size, including its length prefix. `buffer` may already hold its
    /// start.
    async fn receive_size(&self, buffer: &mut PooledBuffer) -> io::Result<usize> {
        self.fill(&mut buffer.bytes, LENGTH_BYTES).await?;
        let claimed = usize::try_from((&buffer.bytes[..]).get_i32()).ok();
        let claimed = claimed.filter(|size| *size <= self.max_response_bytes);
        let size = claimed.map(|size| LENGTH_BYTES + size);
        let size = size.filter(|size| *size >= buffer.bytes.len());
        size.ok_or_else(|| io::Error::other("it sent no Kafka response"))
    }

    async fn receive_rest(&self, mut buffer: PooledBuffer, size: usize) -> io::Result<Bytes> {
        let buffers = &self.buffers;
        if buffer.bytes.capacity() < size {
            let mut larger = buffers.take(size);
            larger.bytes.extend_from_slice(&buffer.bytes);
            runtime::count(|counters| counters.copied_bytes += buffer.bytes.len() as u64);
            buffers.give_back(std::mem::replace(&mut buffer, larger));
        }
        self.fill(&mut buffer.bytes, size).await?;
        let mut frame = buffer.bytes.split().freeze();
        buffers.give_back(buffer);
        frame.advance(LENGTH_BYTES);
        Ok(frame)
    }

    async fn fill(&self, bytes: &mut BytesMut, size: usize) -> io::Result<()> {
        while bytes.len() < size {
            self.readable_for(size - bytes.len()).await?;
            self.stream.try_receive(bytes, size - bytes.len())?;
            runtime::yield_if_needed().await;
        }
        Ok(())
    }

    async fn readable_for(&self, missing_bytes: usize) -> io::Result<()> {
        let readable = async {
            self.stream.readable_for(missing_bytes).await;
            Ok(())
        };
        self.with_timeout(readable).await
    }

    async fn with_timeout(&self, work: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        stream::with_timeout(self.timeout, work).await
    }
}
