//! A client connection from start to end: `accept` assigns it to a shard, `handshake` authenticates
//! it, and `request_loops` serves it, until `moving` takes it to another shard.

mod accept;
mod client_sockets;
mod controller;
mod handshake;
mod login;
mod moving;
mod request_loops;

pub use accept::{accept, bind, bound_address, fix_buffers, listen};
pub use client_sockets::ClientSockets;
pub use controller::serve_relayed;
