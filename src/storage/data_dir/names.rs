//! The files that say whose a directory is, and in what state.

/// The newest format of a data directory that this release reads, and the one that it writes.
pub(super) const FORMAT: u32 = 2;

pub const IDENTITY: &str = "hayase.properties";
pub const METADATA: &str = "hayase.metadata";
pub const QUORUM_STATE: &str = "quorum-state";
pub const CLEAN_SHUTDOWN: &str = ".hayase_cleanshutdown";
/// The id of the directory at each path of `log.dirs`.
pub const DIRECTORIES: &str = "hayase.dirs";
/// An operator creates this in the empty directory that replaces a lost one.
pub const REPLACEMENT: &str = "hayase.new";
/// Written and synced to see whether one of several disks works.
pub const PROBE: &str = "hayase.probe";
/// What `hayase migrate` has read from Kafka. It stands in for [`METADATA`] until the first start.
pub const IMPORT: &str = "hayase.import";
/// The steps of a migration that has not ended.
pub const MIGRATION: &str = "hayase.migration";
/// Kafka's own identity file. We write one too where Kafka's tools need it, and mark it as ours.
pub const META: &str = "meta.properties";
pub const META_MARK: &str = "# Written by Hayase for Kafka's tools.\n";
