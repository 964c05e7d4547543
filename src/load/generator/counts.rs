//! The numbers that a run's threads and its driver exchange. Each set exists as atomics, and as a
//! plain copy that goes to and from workers on other machines.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use serde::{Deserialize, Serialize};

/// Set by the driver. Times are in microseconds from the run's epoch.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(in crate::load) struct Controls<T> {
    /// The load starts here, and so does the schedule of a fixed rate.
    pub pace_from_us: T,
    pub pace_until_us: T,
    pub measure_from_us: T,
    /// Producers stop when they have queued this many records.
    pub max_records: T,
}

impl Controls<AtomicU64> {
    pub fn before_start() -> Self {
        Self {
            pace_from_us: u64::MAX.into(),
            pace_until_us: u64::MAX.into(),
            measure_from_us: u64::MAX.into(),
            max_records: 0.into(),
        }
    }

    pub fn load(&self) -> Controls<u64> {
        Controls {
            pace_from_us: self.pace_from_us.load(SeqCst),
            pace_until_us: self.pace_until_us.load(SeqCst),
            measure_from_us: self.measure_from_us.load(SeqCst),
            max_records: self.max_records.load(SeqCst),
        }
    }

    /// The start comes last, since the others must hold from then on.
    pub fn store(&self, controls: Controls<u64>) {
        self.pace_until_us.store(controls.pace_until_us, SeqCst);
        self.measure_from_us.store(controls.measure_from_us, SeqCst);
        self.max_records.store(controls.max_records, SeqCst);
        self.pace_from_us.store(controls.pace_from_us, SeqCst);
    }
}

macro_rules! totals {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Counted by the threads.
        #[derive(Clone, Copy, Default, Serialize, Deserialize)]
        pub(in crate::load) struct Totals<T> {
            $($(#[$doc])* pub $name: T,)*
        }

        impl Totals<AtomicU64> {
            pub fn load(&self) -> Totals<u64> {
                Totals { $($name: self.$name.load(SeqCst),)* }
            }

            pub fn add(&self, more: Totals<u64>) {
                $(if more.$name > 0 {
                    self.$name.fetch_add(more.$name, SeqCst);
                })*
            }
        }

        impl Totals<u64> {
            pub fn minus(self, part: Self) -> Self {
                Self { $($name: self.$name.saturating_sub(part.$name),)* }
            }
        }
    };
}

totals! {
    queued,
    acked,
    /// Summed over readers. Another writer's records count only in a run without producers.
    consumed,
    /// The values of those records.
    foreign_bytes,
    /// Batches that failed their CRC or could not be parsed.
    unreadable,
}
