//! Why a connection ended, and how that is logged.

use std::io::{self, ErrorKind::InvalidData, ErrorKind::Other};
use std::net::SocketAddr;

use tracing::{debug, info};

use crate::log_throttle::{throttled, warn_throttled};
use crate::protocol::ErrorCode;
use crate::protocol::frame::FrameError;
use crate::server::limits::ExceededLimit;

#[derive(Debug, thiserror::Error)]
pub enum CloseReason {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it was idle for connections.max.idle.ms")]
    Idle,
    #[error("it was too slow to send a request")]
    Stalled,
    #[error("it announced a request of {claimed} bytes; {setting} allows {max_bytes}")]
    BadLength {
        claimed: i32,
        setting: &'static str,
        max_bytes: usize,
    },
    #[error("it held a part of memory.budget.bytes that others waited for, and made no progress")]
    Evicted,
    #[error("its user was deleted")]
    UserDeleted,
    #[error("its login has expired, and it did not log in again")]
    SessionExpired,
    /// It has ended on this shard only.
    #[error("it moves to another shard")]
    Moving,
    #[error(transparent)]
    Refused(#[from] ExceededLimit),
    #[error(transparent)]
    Frame(#[from] FrameError),
    /// With acks=0 this is the only way to tell the producer.
    #[error("a Produce with acks=0 failed: {0}")]
    Unacknowledged(ErrorCode),
}

impl CloseReason {
    pub fn log(self, peer: SocketAddr) {
        match self {
            Self::Io(error) if matches!(error.kind(), Other | InvalidData) => {
                warn_throttled!("closing the connection from {peer}: {error}");
            }
            reason @ (Self::Io(_) | Self::Idle) => debug!("{peer} is gone: {reason}"),
            reason @ (Self::UserDeleted | Self::SessionExpired) => {
                info!("closing the connection from {peer}: {reason}")
            }
            reason @ Self::Moving => debug!("{peer}: {reason}"),
            Self::Refused(limit) => limit.log(peer.ip()),
            // Each arm has its own throttle, so that a flood of one cause does not hide the others.
            reason @ Self::Evicted => {
                warn_throttled!("closing the connection from {peer}: {reason}")
            }
            reason @ Self::Stalled => {
                warn_throttled!("closing the connection from {peer}: {reason}")
            }
            reason @ Self::BadLength { .. } => {
                warn_throttled!("closing the connection from {peer}: {reason}");
            }
            reason @ Self::Frame(_) => {
                warn_throttled!("closing the connection from {peer}: {reason}")
            }
            // That is how such a producer learns of a new leader.
            reason @ Self::Unacknowledged(ErrorCode::NotLeaderOrFollower) => {
                throttled!(info, "closing the connection from {peer}: {reason}");
            }
            reason @ Self::Unacknowledged(_) => {
                warn_throttled!("closing the connection from {peer}: {reason}");
            }
        }
    }
}
