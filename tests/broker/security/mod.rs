//! TLS and SASL, for clients and between nodes.

mod decoys;
mod jaas_file;
mod logins;
mod nodes;
mod oauth;
mod problems;
mod protective;
mod providers;
mod sessions;
mod tls;

use std::fs;
use std::io;
use std::net::SocketAddr;

use hayase::security::ClientSecurity;
use kafka_protocol::messages::MetadataRequest;

use tempfile::TempDir;

use crate::support::{Broker, BrokerBuilder, Client};

const MAP: &str = "listener.security.protocol.map";

/// Connects, and gets an answer that only an admitted peer gets.
fn get_in(address: SocketAddr, security: &ClientSecurity) -> io::Result<()> {
    let mut client = Client::try_connect_as(address, security)?;
    client.try_call(12, &MetadataRequest::default()).map(drop)
}

/// A directory for a test's settings and secrets. In what is written there, `@` stands for its path.
struct Files(TempDir);

impl Files {
    fn new() -> Self {
        Self(TempDir::with_prefix("hayase-test-").unwrap())
    }

    fn write(&self, name: &str, text: &str) -> String {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text.replace('@', self.0.path().to_str().unwrap())).unwrap();
        path.display().to_string()
    }

    fn broker(&self, settings: &str) -> BrokerBuilder {
        let file = self.write("server.properties", settings);
        Broker::builder().cores(1).file(file.into())
    }
}

/// The same text as editors save it.
fn as_saved(text: &str) -> [Vec<u8>; 4] {
    let windows = text.replace('\n', "\r\n");
    let utf16 = format!("\u{feff}{windows}");
    [
        text.trim_end().into(),
        format!("\u{feff}{windows}").into(),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        utf16.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ]
}

/// What a broker says when it refuses to start, which must leave no data behind.
#[track_caller]
fn refusal(builder: BrokerBuilder, case: &str) -> String {
    let mut broker = builder.build();
    assert!(broker.try_start_again().is_err(), "it started with {case}");
    assert!(!broker.data_dir().exists());
    broker.stderr() + &broker.stdout()
}
