//! What `--http` serves: health checks and Prometheus metrics.
//!
//! | Modules, lowest first | Runs on | Job |
//! |---|---|---|
//! | `monitor` | The control thread | Liveness and readiness |
//! | `lag`, `sample` | Each shard | Collecting the shard's figures for a scrape |
//! | `encoder`, `process`, `page` | A blocking thread | The text of `/metrics` |
//! | `scrape` | The control thread | Asking the shards for samples |
//! | `endpoints` | The control thread | The HTTP listener |

mod encoder;
mod endpoints;
#[cfg(feature = "unstable-internals")]
mod fault_injection;
mod lag;
mod monitor;
mod page;
mod process;
mod sample;
mod scrape;

pub use self::endpoints::serve;
pub use self::monitor::BrokerMonitor;
