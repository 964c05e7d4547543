//! What `--http` serves: health checks and Prometheus metrics.
//!
//! | Modules, lowest first | Runs on | Job |
//! |---|---|---|
//! | `monitor` | The control thread | Liveness and readiness |
//! | `encoder` | A blocking thread | Families of series, and their labels |
//! | `lag`, `coordinators`, `sample` | Each shard | Collecting the shard's figures for a scrape |
//! | `clients`, `process`, `storage`, `page` | A blocking thread | The text of `/metrics` |
//! | `scrape` | The control thread | Asking the shards for samples |
//! | `endpoints` | The control thread | The HTTP listener |

mod clients;
mod coordinators;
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
mod storage;

pub use self::endpoints::serve;
pub use self::monitor::BrokerMonitor;
