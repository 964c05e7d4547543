//! The memory budget, the limits of `docs/limits.md`, and quotas.

mod capped;
mod connections;
mod counts;
mod memory;
mod quotas;
mod replication;

use kafka_protocol::messages::ApiVersionsRequest;
use socket2::{Domain, Socket, Type};

use crate::support::*;

/// Writes a value of `size` to the end of `t`, and reads it back.
#[track_caller]
fn assert_served(client: &mut Client, size: usize) {
    let value = vec![b'v'; size];
    let offset = client.append("t", 0, batch(&[&value]));
    let records = client.fetch("t", 0, offset).records.unwrap();
    assert!(stored_records(&records)[0].value.as_deref() == Some(&value));
}

/// Whether the broker answers, or closes the connection instead.
fn is_answered(client: &mut Client) -> bool {
    client.try_call(0, &ApiVersionsRequest::default()).is_ok()
}

/// Connections up to the first that is refused.
fn connect_until_refused(connect: impl Fn() -> Client) -> Vec<Client> {
    let next = || Some(connect()).map(|mut client| (is_answered(&mut client), client));
    let admitted = std::iter::from_fn(next).map_while(|(is_in, client)| is_in.then_some(client));
    admitted.take(1000).collect()
}

/// A client whose socket `prepare` has set up before it connects.
fn connect_with(broker: &Broker, prepare: impl Fn(&Socket) -> std::io::Result<()>) -> Client {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    prepare(&socket).unwrap();
    socket.connect(&broker.address().into()).unwrap();
    Client::over(socket.into()).unwrap()
}
