//! What keeps clients from using up the broker: the memory budget, the limits on connections, and
//! byte quotas. `docs/limits.md` states them.

mod budget;
mod connections;
mod eviction;
mod holder;
mod memory;
mod quotas;

pub use budget::{Budget, CONNECTION_BYTES};
pub use connections::{Connections, Pass, Refusal};
pub use holder::{Charge, Holder};
pub use memory::{Memory, Use};
pub use quotas::{Meter, QuotaState, SharedLedger};
