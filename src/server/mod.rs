//! Serves the Kafka protocol, on one [`shard::Shard`] for each core.
//!
//! Each module imports only from the rows above it, and nothing above the row of `shard` knows that
//! type.
//!
//! | Modules, lowest first | Job |
//! |---|---|
//! | `view`, `stats`, `client_traffic`, `stream` | Which shard owns each partition; counters; counters by client; a socket with optional TLS |
//! | `affinity` | When a connection moves to another shard |
//! | `fetch_wakers` | How a partition wakes a parked fetch |
//! | `limits` | The memory budget, buffers, connection limits and quotas |
//! | `auth` | ACL checks, password checks, logins and certificate reloading |
//! | `node` | The state that all shards share |
//! | `peers` | Connections and requests to other brokers |
//! | `shard` | One core's state and replicas, and messages between shards |
//! | `balancer` | Measures the shards' load, and moves hot partitions between them |
//! | `coordinators` | Routing to group and transaction coordinators |
//! | `leader_queries` | Asking many partitions' leaders at once |
//! | `log_ranges`, `record_times` | The leaders' start and end offsets, and records' timestamps, for groups' lag |
//! | `connection` | One client connection's state, input and output |
//! | `fetch` | Fetch sessions, and waiting for records |
//! | `api` | One handler for each request |
//! | `listener` | Accepting connections, the handshake, and the loops that call the handlers |

mod affinity;
mod api;
pub mod auth;
pub mod balancer;
pub mod client_traffic;
mod connection;
pub mod coordinators;
mod fetch;
mod fetch_wakers;
mod leader_queries;
pub mod limits;
pub mod listener;
pub mod log_ranges;
pub mod node;
pub mod peers;
pub mod reconfigure;
pub mod record_times;
pub mod shard;
mod share_session;
pub mod share_state;
pub mod stats;
pub mod stream;
pub mod view;
