//! A broker's replicas: their logs, replication, maintenance, and the coordinators on top of them.
//!
//! A broker divides its replicas among [`ReplicaManager`]s, each of which runs on one thread. All
//! that this module needs from outside comes through [`Environment`], so the broker and the
//! simulator run the same code.
//!
//! | Modules, lowest first | Job |
//! |---|---|
//! | `env`, `log_dir`, `remote_cache`, `context` | The surroundings, and what the replicas of one manager share |
//! | `traffic`, `move_gate` | How work is counted; holding requests while a replica changes managers |
//! | `lifecycle`, `open_log`, `state` | One replica's state: [`Partition`] |
//! | `tiering` | Reading from the remote store, and changing what it has |
//! | `append`, `flush`, `follow`, `read` | The leader's writes, fsync, the follower's writes, fetches |
//! | `failure`, `mend`, `retention` | Failed and damaged logs; deleting old records |
//! | `relocate` | Moving a replica to another directory, or rebuilding it there |
//! | `task` | The task that takes one replica through its life cycle |
//! | `coordinators` | The coordinators of the internal topics |
//! | `leader_call`, `shares` | Share groups' deliveries from the partitions that are led here |
//! | `manager`, `share_requests` | The map of replicas, and the entry points for requests |
//! | `journal`, `dirs`, `fetcher`, `controller_channel`, `load_report`, `maintenance` | A manager's background tasks |
//! | `handover` | Moving a replica to another manager |
//! | `origins`, `reconcile` | Start, stop, and applying metadata to all managers |

mod append;
mod checkpoint_files;
mod checkpointer;
mod context;
mod controller_channel;
mod coordinators;
mod damage;
mod dirs;
mod env;
mod failure;
mod fetcher;
mod flush;
mod folders;
mod follow;
mod gauges;
mod handover;
mod journal;
mod leader_call;
mod lifecycle;
mod load_report;
mod log_dir;
mod maintenance;
mod manager;
mod mend;
mod move_gate;
mod open_log;
mod origins;
mod read;
mod reconcile;
mod rejected_batches;
mod relocate;
mod remote_cache;
mod replay;
mod retention;
mod share_requests;
mod shares;
mod state;
mod task;
mod throttle;
mod tiering;
mod traffic;
mod verification;
mod watchers;

pub use self::append::SYNC_ONLY;
pub use self::context::{ManagerConfig, SharedState};
pub use self::coordinators::HostedCoordinator;
pub use self::dirs::requests::{
    DirStatus, describe_dirs, dir_of, future_of, measure_dir, move_replica, prefer_dir,
    probed_space, size_of_log,
};
pub use self::env::{CommandError, Environment, Managers, ReplicaEvent};
pub use self::handover::{can_move, move_to_manager};
pub use self::leader_call::{LeaderCall, LeaderReply, is_transient};
pub use self::lifecycle::CloseOutcome;
pub use self::load_report::{measure_load, report_load};
pub use self::manager::ReplicaManager;
pub use self::mend::ANY_REPLICA;
pub use self::move_gate::RequestKind;
pub use self::open_log::{AppendOptions, AppendResult, PendingAcks};
pub use self::read::{
    FetchLimits, FetchingFollower, Locality, LogBounds, PartitionFetch, PartitionRead,
    READ_COMMITTED, WatchedFetch,
};
pub use self::reconcile::{start, stop};
pub use self::rejected_batches::TopicKey;
pub use self::remote_cache::TieringLimits;
pub use self::replay::replay_all;
pub use self::retention::delete_records;
pub use self::share_requests::{acknowledge, acquire, serve_call};
pub use self::shares::{ShareFetch, ShareRead};
pub use self::state::Partition;
pub use self::tiering::{largest_timestamp, offset_for_time};
pub use self::traffic::load_of;
pub use self::verification::VerificationGuard;
pub use self::watchers::LastFetchTime;
