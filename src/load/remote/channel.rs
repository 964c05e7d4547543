//! A connection between a coordinator and a worker: signed messages of JSON.
//!
//! Each side sends a nonce, and then proves that it has the token by signing an empty message. Every
//! signature covers both nonces, the sender, and the message's number, so none can be replayed.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use ring::rand::{SystemRandom, generate};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::load::Token;

pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A worker stops its load when its coordinator has been silent for this long.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_MESSAGE_BYTES: usize = 1 << 30;
const SIGNATURE_BYTES: usize = 32;

type Nonce = [u8; 32];

pub(super) struct Channel {
    stream: TcpStream,
    token: Token,
    is_worker: bool,
    /// The coordinator's, and the worker's.
    nonces: [Nonce; 2],
    sent: u64,
    received: u64,
}

fn nonce() -> io::Result<Nonce> {
    let random = generate(&SystemRandom::new());
    Ok(random
        .map_err(|_| io::Error::other("no random numbers"))?
        .expose())
}

impl Channel {
    /// Fails unless the peer has the same token. The coordinator proves that first.
    pub fn open(stream: TcpStream, token: &Token, is_worker: bool) -> io::Result<Self> {
        let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(SILENCE_TIMEOUT))?;
        let (token, own) = (token.clone(), nonce()?);
        let mut channel = Self {
            stream,
            token,
            is_worker,
            nonces: [own; 2],
            sent: 0,
            received: 0,
        };
        channel.stream.write_all(&own)?;
        let other = channel.read(own.len(), deadline)?;
        channel.nonces[usize::from(!is_worker)].copy_from_slice(&other);
        if !is_worker {
            channel.send_bytes(&[])?;
        }
        let differs = |_| io::Error::new(ErrorKind::PermissionDenied, "the tokens differ");
        channel.receive_bytes(0, deadline).map_err(differs)?;
        if is_worker {
            channel.send_bytes(&[])?;
        }
        Ok(channel)
    }

    fn read(&mut self, length: usize, deadline: Instant) -> io::Result<Vec<u8>> {
        let (mut bytes, mut filled) = (vec![0; length], 0);
        while filled < length {
            let left = deadline.checked_duration_since(Instant::now());
            self.stream
                .set_read_timeout(Some(left.ok_or(ErrorKind::TimedOut)?))?;
            match self.stream.read(&mut bytes[filled..]) {
                Ok(0) => return Err(io::Error::other("the connection was closed")),
                Ok(count) => filled += count,
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(bytes)
    }

    fn signed_part(&self, is_from_worker: bool, number: u64, body: &[u8]) -> Vec<u8> {
        [
            self.nonces.as_flattened(),
            &[u8::from(is_from_worker)],
            &number.to_be_bytes(),
            body,
        ]
        .concat()
    }

    fn send_bytes(&mut self, body: &[u8]) -> io::Result<()> {
        let signature = self
            .token
            .sign(&self.signed_part(self.is_worker, self.sent, body));
        self.sent += 1;
        let length = (body.len() as u64).to_be_bytes();
        self.stream
            .write_all(&[&length, signature.as_ref(), body].concat())
    }

    fn receive_bytes(&mut self, max_bytes: usize, deadline: Instant) -> io::Result<Vec<u8>> {
        let head = self.read(size_of::<u64>() + SIGNATURE_BYTES, deadline)?;
        let (length, signature) = head.split_first_chunk().expect("it was read in full");
        let length = Some(u64::from_be_bytes(*length)).filter(|it| *it <= max_bytes as u64);
        let body = self.read(
            length.ok_or_else(|| io::Error::other("a message is too large"))? as usize,
            deadline,
        )?;
        if !(self.token).has_signed(
            &self.signed_part(!self.is_worker, self.received, &body),
            signature,
        ) {
            return Err(io::Error::other("a message has a wrong signature"));
        }
        self.received += 1;
        Ok(body)
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.send_bytes(&serde_json::to_vec(message)?)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let body = self.receive_bytes(MAX_MESSAGE_BYTES, Instant::now() + SILENCE_TIMEOUT)?;
        Ok(serde_json::from_slice(&body)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_is_repeated_after_the_handshake_is_refused() {
        let (listener, token) = (
            std::net::TcpListener::bind("127.0.0.1:0").unwrap(),
            Token::of(b"secret"),
        );
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut worker, mut coordinator) = std::thread::scope(|scope| {
            let worker =
                scope.spawn(|| Channel::open(listener.accept().unwrap().0, &token, true).unwrap());
            let coordinator = Channel::open(stream, &token, false).unwrap();
            (worker.join().unwrap(), coordinator)
        });
        coordinator.send(&7).unwrap();
        coordinator.sent -= 1;
        coordinator.send(&7).unwrap();
        assert_eq!(worker.receive::<u8>().unwrap(), 7);
        assert!(
            worker
                .receive::<u8>()
                .unwrap_err()
                .to_string()
                .contains("wrong signature")
        );
    }
}
