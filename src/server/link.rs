//! A connection to another broker: one request at a time, answered into the shard's pooled buffers.
//!
//! A leader answers a follower's parked Fetch as soon as the next request begins to arrive. So to get
//! a new partition in, the follower sends that request's first byte ahead, which is always 0.

use std::io;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use futures_lite::FutureExt;
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use kafka_protocol::protocol::Request;

use crate::config::Endpoint;
use crate::protocol::Guarded;
use crate::protocol::frame::{self, LENGTH_BYTES};
use crate::runtime::{self, Permit, Socket};
use crate::security::sasl::{ClientLogin, Login, LoginRequest};
use crate::server::connection::{Buffer, Buffers, PEER_CLIENT_ID};
use crate::server::shard::Shard;
use crate::server::stream::{self, Stream};

/// The first version with the follower's broker epoch.
pub const FETCH_VERSION: i16 = 15;
/// One read takes in a response of this size. Of a larger one, this much may be moved.
const FIRST_READ_BYTES: usize = 4096;
/// Long enough for TCP to send its first packet a second time.
const CONNECT_LIMIT: Duration = Duration::from_secs(2);

pub struct Link {
    socket: Stream,
    request: BytesMut,
    correlation_id: i32,
    /// Whether the first byte of the next request has gone ahead.
    has_hurried: bool,
    /// How long the leader may stay silent.
    patience: Duration,
    /// Small until the other side has shown that it is a broker.
    max_response_bytes: usize,
}

impl Link {
    /// Also secures the connection and logs in, as the inter-broker listener demands.
    pub async fn connect(
        shard: &Shard,
        endpoint: &Endpoint,
        patience: Duration,
    ) -> io::Result<Self> {
        let listener = &shard.node.listeners.inter_broker;
        let socket = Socket::connect(&endpoint.host, endpoint.port, CONNECT_LIMIT).await?;
        let set_up = async {
            let mut link = Self {
                socket: Stream::dial(socket, listener, &endpoint.host).await?,
                request: BytesMut::new(),
                correlation_id: 0,
                has_hurried: false,
                patience,
                max_response_bytes: listener.settings.max_login_bytes,
            };
            if let Some(login) = &listener.settings.login {
                link.log_in(login, &shard.buffers).await?;
            }
            link.max_response_bytes = usize::MAX;
            Ok(link)
        };
        Box::pin(stream::within(listener.settings.setup_timeout, set_up)).await
    }

    async fn log_in(&mut self, login: &Login, buffers: &Buffers) -> io::Result<()> {
        let (mut state, first) = ClientLogin::start(login);
        let mut next = Some(first);
        while let Some(request) = next {
            let progress = match request {
                LoginRequest::Handshake(it) => {
                    state.handle_handshake(self.call(&it, 1, buffers).await?)
                }
                LoginRequest::Authenticate(it) => {
                    state.handle_authenticate(self.call(&it, 2, buffers).await?)
                }
            };
            next = progress.map_err(|error| io::Error::other(format!("cannot log in: {error}")))?;
        }
        Ok(())
    }

    /// Once `hurry` completes, the leader is asked to answer with what it has. The permit is the
    /// response's part of the memory budget, and it is not received before there is one.
    pub async fn fetch(
        &mut self,
        request: &FetchRequest,
        shard: &Shard,
        hurry: impl Future<Output = ()>,
    ) -> io::Result<(FetchResponse, Permit)> {
        let buffers = &shard.buffers;
        self.send(request, FETCH_VERSION).await?;
        let hurried = async {
            hurry.await;
            Ok(true)
        };
        // The socket can seem readable when it is not.
        let mut buffer = None;
        let first_bytes = async {
            loop {
                self.readable_for(1).await?;
                let mut taken = buffers.take(FIRST_READ_BYTES);
                if self
                    .socket
                    .try_receive(&mut taken.bytes, FIRST_READ_BYTES)?
                    > 0
                {
                    buffer = Some(taken);
                    return Ok::<_, io::Error>(false);
                }
                buffers.give_back(taken);
            }
        };
        if first_bytes.or(hurried).await? {
            self.in_time(self.socket.send(&[0], false)).await?;
            self.has_hurried = true;
        }
        let mut buffer = buffer.unwrap_or_else(|| buffers.take(FIRST_READ_BYTES));
        let size = self.receive_size(&mut buffer).await?;
        let permit = shard.memory.fetched.acquire(Buffers::size_for(size)).await;
        let frame = self.receive_rest(buffer, size, buffers).await?;
        Ok((self.decode::<FetchRequest>(frame, FETCH_VERSION)?, permit))
    }

    /// For any request but Fetch.
    pub async fn call<R: Request<Response: Guarded>>(
        &mut self,
        request: &R,
        version: i16,
        buffers: &Buffers,
    ) -> io::Result<R::Response> {
        self.send(request, version).await?;
        let mut buffer = buffers.take(FIRST_READ_BYTES);
        let size = self.receive_size(&mut buffer).await?;
        self.decode::<R>(self.receive_rest(buffer, size, buffers).await?, version)
    }

    /// Completes when the other broker has closed the connection.
    pub async fn closed(&self) {
        self.socket.hung_up().await;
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
        let rest = match (std::mem::take(&mut self.has_hurried), &self.request[..]) {
            (false, rest) | (true, [0, rest @ ..]) => rest,
            _ => return Err(io::Error::other("the request is too large")),
        };
        self.in_time(self.socket.send(rest, false)).await
    }

    /// Of the frame that `buffer` may have the start of, with its length.
    async fn receive_size(&self, buffer: &mut Buffer) -> io::Result<usize> {
        self.fill(&mut buffer.bytes, LENGTH_BYTES).await?;
        let claimed = usize::try_from((&buffer.bytes[..]).get_i32()).ok();
        let claimed = claimed.filter(|size| *size <= self.max_response_bytes);
        let size = claimed.map(|size| LENGTH_BYTES + size);
        let size = size.filter(|size| *size >= buffer.bytes.len());
        size.ok_or_else(|| io::Error::other("it sent no Kafka response"))
    }

    async fn receive_rest(
        &self,
        mut buffer: Buffer,
        size: usize,
        buffers: &Buffers,
    ) -> io::Result<Bytes> {
        if buffer.bytes.capacity() < size {
            let mut roomier = buffers.take(size);
            roomier.bytes.extend_from_slice(&buffer.bytes);
            runtime::count(|counters| counters.copied_bytes += buffer.bytes.len() as u64);
            buffers.give_back(std::mem::replace(&mut buffer, roomier));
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
            self.socket.try_receive(bytes, size - bytes.len())?;
            runtime::yield_if_needed().await;
        }
        Ok(())
    }

    async fn readable_for(&self, missing_bytes: usize) -> io::Result<()> {
        let readable = async {
            self.socket.readable_for(missing_bytes).await;
            Ok(())
        };
        self.in_time(readable).await
    }

    async fn in_time(&self, work: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        stream::within(self.patience, work).await
    }
}
