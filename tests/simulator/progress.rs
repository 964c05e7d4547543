//! Counts of what runs have been through. A run in which nothing happens would pass every check.

use std::fmt;
use std::ops::AddAssign;

macro_rules! steps {
    (records: $($record:ident)*; coordinators: $($coordinator:ident)*; directories: $($directory:ident)*; queues: $($queue:ident)*; shards: $($shard:ident)*; rebalancing: $($rebalancing:ident)*; tiering: $($tiering:ident)*;) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Step {
            $($record,)*
            $($coordinator,)*
            $($directory,)*
            $($queue,)*
            $($shard,)*
            $($rebalancing,)*
            $($tiering,)*
        }

        impl Step {
            pub const OF_RECORDS: &[Self] = &[$(Self::$record),*];
            pub const OF_COORDINATORS: &[Self] = &[$(Self::$coordinator),*];
            pub const OF_DIRECTORIES: &[Self] = &[$(Self::$directory),*];
            pub const OF_QUEUES: &[Self] = &[$(Self::$queue),*];
            pub const OF_TIERING: &[Self] = &[$(Self::$tiering),*];
            pub const OF_REBALANCING: &[Self] = &[$(Self::$rebalancing),*];
            pub const OF_SHARDS: &[Self] = &[$(Self::$shard),*];
            const ALL: &[Self] = &[$(Self::$record,)* $(Self::$coordinator,)* $(Self::$directory,)* $(Self::$queue,)* $(Self::$shard,)* $(Self::$rebalancing,)* $(Self::$tiering),*];
        }
    };
}

steps! {
    records:
        Acknowledged Consumed Deduplicated OldRetryRecognised ImpostorRefused FirstBatchesHeld
        Election ElectionFromElr ElectionByLogs IsrShrunk IsrGrown Reassigned NewController
        Truncation RestartAtOffset LogStartMoved Compacted MetadataInsideWrite
        CleanStop CrashInsideWrite RecordsLostInCrash LogFailure Wipe SyncedBlackout
        BitFlipped SegmentsLost FolderLost DamageFound Mended ClockMoved CrashAfterDirectWrite;
    coordinators:
        CoordinatorLoaded Committed Aborted ProducerRefused MarkerRepeated OffsetCommitted
        AssignedByLeader AssignedByBroker;
    directories:
        DirectoryHarmed Moved Rebuilt;
    queues:
        Delivered DeliveredWithoutLease Redelivered Settled WorkerKilled;
    shards:
        MovedToShard ShardMoveCalledOff CrashInsideShardMove;
    rebalancing:
        BalancingStarted RestorationStarted LeaderDrained;
    tiering:
        Uploaded RemoteStartMoved RemoteRead RemoteAbortRead RemoteSearch RestartFromRemote StoreFailed StoreLied;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Progress([u64; STEPS]);

const STEPS: usize = Step::ALL.len();

impl Default for Progress {
    fn default() -> Self {
        Self([0; STEPS])
    }
}

impl Progress {
    pub fn note(&mut self, step: Step) {
        self.0[step as usize] += 1;
    }

    pub fn count(&self, step: Step) -> u64 {
        self.0[step as usize]
    }
}

impl AddAssign for Progress {
    fn add_assign(&mut self, other: Self) {
        for (sum, count) in self.0.iter_mut().zip(other.0) {
            *sum += count;
        }
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = Step::ALL.iter();
        (steps.filter(|&&step| self.count(step) > 0))
            .try_for_each(|&step| writeln!(f, "{:>10} {step:?}", self.count(step)))
    }
}
