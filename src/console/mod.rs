//! The web console: an HTTP server that is an ordinary client of a Kafka cluster.
//!
//! | Modules, lowest first | Job |
//! |---|---|
//! | `error`, `series`, `listing` | A failed request, a value's history, and a page of a list |
//! | `sampler`, `snapshot`, `metrics` | Reading the cluster and the brokers' metrics in the background |
//! | `user`, `sessions` | What is kept for each Kafka user, and the logins that lead to it |
//! | `api` | One handler for each request. They block |
//! | `assets` | The pages' scripts and styles, which are built in |
//! | `guard`, `routes`, `server` | Checking, dispatching and accepting requests |

mod api;
mod assets;
mod error;
mod guard;
mod listing;
mod metrics;
mod routes;
mod sampler;
mod series;
mod server;
mod sessions;
mod snapshot;
mod user;

pub use self::server::{Console, ConsoleSettings, TlsFiles};
pub use self::snapshot::Sampling;
