//! Counts of what runs have been through. A run in which nothing happens would pass every check.

use std::fmt;
use std::ops::AddAssign;

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Acknowledged,
    Consumed,
    Deduplicated,
    Election,
    ElectionFromElr,
    ElectionByLogs,
    IsrShrunk,
    IsrGrown,
    Truncation,
    RestartAtOffset,
    Reassigned,
    NewController,
    CleanStop,
    CrashInsideWrite,
    RecordsLostInCrash,
    LogFailure,
    Wipe,
    SyncedBlackout,
    CoordinatorLoaded,
    Committed,
    Aborted,
    ProducerRefused,
    MarkerRepeated,
    OffsetCommitted,
    AssignedByLeader,
    AssignedByBroker,
}

impl Step {
    pub const OF_RECORDS: [Self; 18] = [
        Self::Acknowledged,
        Self::Consumed,
        Self::Deduplicated,
        Self::Election,
        Self::ElectionFromElr,
        Self::ElectionByLogs,
        Self::IsrShrunk,
        Self::IsrGrown,
        Self::Truncation,
        Self::RestartAtOffset,
        Self::Reassigned,
        Self::NewController,
        Self::CleanStop,
        Self::CrashInsideWrite,
        Self::RecordsLostInCrash,
        Self::LogFailure,
        Self::Wipe,
        Self::SyncedBlackout,
    ];
    pub const OF_COORDINATORS: [Self; 8] = [
        Self::CoordinatorLoaded,
        Self::Committed,
        Self::Aborted,
        Self::ProducerRefused,
        Self::MarkerRepeated,
        Self::OffsetCommitted,
        Self::AssignedByLeader,
        Self::AssignedByBroker,
    ];
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Progress([u64; Step::OF_RECORDS.len() + Step::OF_COORDINATORS.len()]);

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
        let steps = Step::OF_RECORDS.iter().chain(&Step::OF_COORDINATORS);
        (steps.filter(|&&step| self.count(step) > 0))
            .try_for_each(|&step| writeln!(f, "{:>10} {step:?}", self.count(step)))
    }
}
