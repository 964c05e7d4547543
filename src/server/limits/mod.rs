//! Protects the broker from its clients: the memory budget, connection limits and quotas.
//! `docs/limits.md` describes them for operators.

mod budget;
mod buffers;
mod connection_memory;
mod connections;
mod eviction;
mod memory;
mod quotas;

pub use budget::{CONNECTION_BYTES, MemoryBudget};
pub use buffers::{BufferPool, PooledBuffer, SMALL_FRAME_BYTES};
pub use connection_memory::{ConnectionMemory, MemoryCharge};
pub use connections::{ConnectionLimiter, ConnectionLimits, ConnectionPermit, ExceededLimit};
pub use memory::{MemoryUse, ShardMemory};
pub use quotas::{ConnectionQuota, QuotaMeter, SharedQuotaTracker};
