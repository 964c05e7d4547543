//! The types of the settings' fields, and how each is read from a checked value.

use std::path::PathBuf;

use super::list::items;
use super::listeners::{self, Endpoint};
use super::throttled::ThrottledReplicas;
use super::voters::{self, Voter};
use crate::protocol::NodeId;
use crate::protocol::batch::{Compression, TimestampType};
use crate::security::Secret;

/// What happens to old records. Either, both or neither may apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CleanupPolicy {
    pub delete: bool,
    pub compact: bool,
}

/// Which system interface appends and fetches use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoMode {
    /// io_uring for large transfers, and plain system calls where they are cheaper.
    Auto,
    Uring,
    Syscall,
    Epoll,
}

/// Reads a value that has passed its row's check, or the empty text of a setting without one.
///
/// `None` means that the row's kind allows what its field cannot hold, which the table's test
/// rules out.
pub(super) trait FromSetting: Sized {
    fn from_setting(value: &str) -> Option<Self>;
}

macro_rules! parsed {
    ($($type:ty),*) => {$(
        impl FromSetting for $type {
            fn from_setting(value: &str) -> Option<Self> {
                value.parse().ok()
            }
        }
    )*};
}
parsed!(bool, i16, i32, i64, u32, u64, usize, f64);

impl FromSetting for Vec<PathBuf> {
    fn from_setting(value: &str) -> Option<Self> {
        Some(items(value).map(PathBuf::from).collect())
    }
}

impl FromSetting for NodeId {
    fn from_setting(value: &str) -> Option<Self> {
        value.parse().ok().map(Self)
    }
}

impl FromSetting for Vec<NodeId> {
    fn from_setting(value: &str) -> Option<Self> {
        items(value).map(NodeId::from_setting).collect()
    }
}

impl FromSetting for Option<i16> {
    fn from_setting(value: &str) -> Option<Self> {
        match value {
            "" => Some(None),
            value => value.parse().ok().map(Some),
        }
    }
}

impl FromSetting for Option<String> {
    fn from_setting(value: &str) -> Option<Self> {
        Some((!value.is_empty()).then(|| value.to_owned()))
    }
}

impl FromSetting for Option<Secret> {
    fn from_setting(value: &str) -> Option<Self> {
        Some((!value.is_empty()).then(|| Secret::new(value)))
    }
}

impl FromSetting for Vec<Endpoint> {
    fn from_setting(value: &str) -> Option<Self> {
        listeners::parse(value).ok()
    }
}

impl FromSetting for Vec<Voter> {
    fn from_setting(value: &str) -> Option<Self> {
        voters::parse(value).ok()
    }
}

impl FromSetting for ThrottledReplicas {
    fn from_setting(value: &str) -> Option<Self> {
        Self::parse(value)
    }
}

impl FromSetting for CleanupPolicy {
    fn from_setting(value: &str) -> Option<Self> {
        Some(Self {
            delete: items(value).any(|item| item == "delete"),
            compact: items(value).any(|item| item == "compact"),
        })
    }
}

macro_rules! words {
    ($type:ty: $($word:literal => $value:expr),*) => {
        impl FromSetting for $type {
            fn from_setting(value: &str) -> Option<Self> {
                match value {
                    $($word => Some($value),)*
                    _ => None,
                }
            }
        }
    };
}
words!(IoMode: "auto" => Self::Auto, "uring" => Self::Uring, "syscall" => Self::Syscall, "epoll" => Self::Epoll);
words!(TimestampType: "CreateTime" => Self::CreateTime, "LogAppendTime" => Self::LogAppendTime);
words!(Option<Compression>:
    "producer" => None,
    "uncompressed" => Some(Compression::None),
    "gzip" => Some(Compression::Gzip),
    "snappy" => Some(Compression::Snappy),
    "lz4" => Some(Compression::Lz4),
    "zstd" => Some(Compression::Zstd)
);
