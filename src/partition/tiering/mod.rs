//! A replica's use of the remote store. A `Log` is only the local tier: the offsets below its start are
//! served from here. `maintenance::remote` uploads and deletes.

mod catalogue;
mod download;
mod failure;
mod read;
mod search;

pub(super) use self::catalogue::{agree_with_remote_log, record, trim};
pub(super) use self::download::store_of;
pub(super) use self::failure::{RemoteOperation, report_failure};
pub(super) use self::read::{log_at, restart_point, try_log_at};
pub use self::search::{largest_timestamp, offset_for_time};
