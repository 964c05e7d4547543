//! A client connection from start to end: `accept` assigns it to a shard, `handshake` authenticates
//! it, and `request_loops` serves it.

mod accept;
mod client_sockets;
mod controller;
mod handshake;
mod login;
mod request_loops;

pub use accept::{accept, bind, bound_address, fix_buffers, listen};
pub use client_sockets::ClientSockets;
pub use controller::serve_relayed;
