//! Gives ureq our TLS, so that an issuer's certificate is judged as a broker's is.

use std::io::{Read, Write};

use rustls::{ClientConnection, StreamOwned};
use ureq::Error;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport, TransportAdapter,
};

use crate::security::tls;

#[derive(Debug)]
pub(super) struct HttpsConnector(pub tls::Connector);

pub(super) struct HttpsTransport {
    stream: StreamOwned<ClientConnection, TransportAdapter>,
    buffers: LazyBuffers,
}

impl<T: Transport> Connector<T> for HttpsConnector {
    type Out = HttpsTransport;

    /// The handshake takes place with the first write.
    fn connect(&self, to: &ConnectionDetails, tcp: Option<T>) -> Result<Option<Self::Out>, Error> {
        let session = self
            .0
            .connect(to.uri.host().unwrap_or_default().trim_matches(['[', ']']))?;
        Ok(tcp.map(|tcp| HttpsTransport {
            stream: StreamOwned::new(
                session,
                TransportAdapter::new(tcp.boxed(), to.current_time.clone()),
            ),
            buffers: LazyBuffers::new(
                to.config.input_buffer_size(),
                to.config.output_buffer_size(),
            ),
        }))
    }
}

impl Transport for HttpsTransport {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, size: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.stream.sock.set_timeout(timeout);
        self.stream.write_all(&self.buffers.output()[..size])?;
        Ok(self.stream.flush()?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.stream.sock.set_timeout(timeout);
        let size = match self.stream.read(self.buffers.input_append_buf()) {
            // Many servers close without a word. A body that is cut short is no valid JSON.
            Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => 0,
            read => read?,
        };
        self.buffers.input_appended(size);
        Ok(size > 0)
    }

    /// No connection is used twice.
    fn is_open(&mut self) -> bool {
        false
    }

    fn is_tls(&self) -> bool {
        true
    }
}

impl std::fmt::Debug for HttpsTransport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HttpsTransport").finish_non_exhaustive()
    }
}
