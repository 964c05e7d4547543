//! TLS and SASL, for clients and between nodes.

mod logins;
mod nodes;
mod tls;

use std::io;
use std::net::SocketAddr;

use hayase::security::ClientSecurity;
use kafka_protocol::messages::MetadataRequest;

use crate::support::Client;

const MAP: &str = "listener.security.protocol.map";

/// Connects, and gets an answer that only an admitted peer gets.
fn get_in(address: SocketAddr, security: &ClientSecurity) -> io::Result<()> {
    let mut client = Client::try_connect_as(address, security)?;
    client.try_call(12, &MetadataRequest::default()).map(drop)
}
