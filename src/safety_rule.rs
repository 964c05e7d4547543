//! Safety rules that the simulator takes out one at a time, to show that its checks notice.
//!
//! Without the feature `unstable-internals` every rule always holds, and the checks compile away.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SafetyRule {
    /// A follower compares leader epochs with its leader, and truncates where the logs diverge.
    TruncationByEpoch,
    /// The high watermark also waits for a replica whose addition to the ISR is only proposed.
    MaximalIsr,
    /// A broker that restarts without a clean shutdown leaves the ISR and the ELR.
    CleanShutdown,

    /// A log that starts later than was recorded is damaged.
    RecordedLogStart,
    /// A replica whose folder is gone tells the controller, and does not pass for an empty one.
    LostFolderReport,
    /// Each fsync is recorded, so that records lost after a crash do not pass for a torn write.
    SyncedOffsets,
    /// A log with a leader epoch beyond the partition's is damaged.
    EpochCheckOnOpen,
    /// A leader verifies the batches that it sends to a follower outside the ISR.
    VerifiedCatchUp,
    /// A damaged log is replaced only once the leader has shown all of its good batches.
    LeaderCheckBeforeReplacing,
    /// A replica outside the ISR also tells the controller before it replaces its log.
    ReportBeforeReplacing,
    /// Expiry goes by the trusted time, and not by the wall clock.
    TrustedTime,
    /// Followers apply no retention of their own.
    RetentionByLeader,
    /// A leader that may have been replaced applies no retention.
    NoRetentionByStaleLeader,
    /// A follower that may have missed tombstones fetches a compacted log anew.
    MissedDeletes,
    /// A follower that returns to a compacted log keeps nothing above its high watermark.
    RefetchAboveHighWatermark,

    /// Of a replica's folders in several directories, only the recorded one counts.
    RecordedHomes,
    /// A replica in an offline directory starts afresh only if another one is in sync.
    PeerBeforeRebuilding,

    /// Requests wait while their replica moves to another shard.
    RequestsWaitForMove,

    /// A write in the journal is not durable before the writes below it are.
    JournalAfterFsync,
    /// A journal file is reused only when its logs are flushed.
    FlushBeforeReuse,
    /// A record is replayed only under the marker that it was written under.
    JournalMarkers,

    /// A batch with the sequence numbers of a recent one is a duplicate only with the same contents.
    RetryChecksum,
    /// Any other batch with used sequence numbers is a duplicate only if the log has its records.
    RetryVerification,
    /// A retry from before the last five batches is recognised, so its producer does not stall.
    OldRetries,
    /// After an unknown producer's batch is rejected, its later batches are too.
    RejectedFirstBatch,
    /// In a cluster, an unknown producer that starts above sequence 0 has to wait.
    FirstBatchElsewhere,
    /// A rejection on one partition has no effect on another.
    RejectionsByPartition,
    /// At the limit of producer ids the longest idle one is evicted, and new ones are admitted.
    ProducerEviction,

    /// A transaction's first batch in a partition is checked with the coordinator.
    TransactionVerification,
    /// After a marker that went unanswered, the coordinator fences its copies with a higher epoch.
    MarkerFencing,
    /// Coordinators answer only once their writes are committed.
    CoordinatorsWaitForReplicas,
    /// A group coordinator that loads restores the groups' members.
    StoredMembership,

    /// A share group's acknowledgement is answered only once it is stored.
    StoredAcknowledgements,
    /// A share coordinator refuses a leader that has been replaced.
    ShareLeaderFencing,

    /// A local segment of a tiered partition goes only once its upload is recorded.
    UploadBeforeDelete,
    /// A segment is uploaded only once all its records are committed, and all its transactions ended.
    UploadOnlyStable,
    /// An upload is read back before it is recorded.
    VerifiedUploads,
    /// An upload is removed only once it can never be recorded.
    SweepOnlyObsolete,
    /// A new replica takes the producers' state from the remote store.
    RemoteProducerState,
}

#[cfg(feature = "unstable-internals")]
thread_local! {
    static TAKEN_OUT: std::cell::Cell<Option<SafetyRule>> = const { std::cell::Cell::new(None) };
}

impl SafetyRule {
    #[inline]
    pub fn holds(self) -> bool {
        #[cfg(feature = "unstable-internals")]
        return TAKEN_OUT.get() != Some(self);
        #[cfg(not(feature = "unstable-internals"))]
        true
    }

    /// Takes a rule out on this thread, and puts back the one before.
    #[cfg(feature = "unstable-internals")]
    pub fn take_out(rule: Option<Self>) {
        TAKEN_OUT.set(rule);
    }
}
