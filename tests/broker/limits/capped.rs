//! A broker under a memory cap.
//!
//! The cap is a new cgroup inside this process's own, so the kernel kills a broker that goes beyond
//! it. Where none can be made, the broker is told the budget, and only its peak is held to the cap.

use std::fs;
use std::io::Write;
use std::ops::Deref;
use std::path::PathBuf;

use hayase::runtime::{MemoryCgroup, raise_open_file_limit};

use crate::support::*;

struct Cgroup(PathBuf);

impl Cgroup {
    fn new(cap_bytes: usize) -> Option<Self> {
        let own = MemoryCgroup::own()?;
        let name = format!("hayase-test-{:016x}", fastrand::u64(..));
        let directory = own.directory.join(name);
        fs::create_dir(&directory).ok()?;
        let cgroup = Self(directory);
        fs::write(cgroup.0.join(own.limit_files[0]), cap_bytes.to_string()).ok()?;
        Some(cgroup)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // The kernel's workers outlive the broker by a moment.
        wait_for("the cgroup to be empty", || fs::remove_dir(&self.0).ok());
    }
}

pub struct Capped {
    // Declared first, so that it has ended when its cgroup is removed.
    broker: Broker,
    _cgroup: Option<Cgroup>,
    cap_bytes: usize,
}

impl Capped {
    /// It has a topic `t` that takes batches of any size.
    pub fn start(builder: BrokerBuilder, cap_mib: usize) -> Self {
        raise_open_file_limit();
        let cap_bytes = cap_mib << 20;
        let cgroup = Cgroup::new(cap_bytes);
        let broker = match &cgroup {
            Some(cgroup) => builder.cgroup(&cgroup.0).start(),
            None => {
                let note = "no memory cgroup can be made here, so only the peak RSS is checked";
                let _ = writeln!(std::io::stderr(), "{note}");
                builder.set("memory.budget.bytes", cap_bytes / 2).start()
            }
        };
        broker.wait_for_log(&format!("memory.budget.bytes is {} MiB", cap_mib / 2));
        let roomy = [("max.message.bytes", "100000000")];
        broker.client().create_topic_with("t", 1, &roomy);
        Self {
            broker,
            _cgroup: cgroup,
            cap_bytes,
        }
    }

    /// The budget is half of the cap, and here the broker stores next to nothing.
    #[track_caller]
    pub fn assert_stayed_within_budget(&self) {
        let peak_bytes = self.peak_memory_bytes();
        println!("{} MiB at the peak, without code", peak_bytes >> 20);
        assert!(peak_bytes < self.cap_bytes / 2);
    }
}

impl Deref for Capped {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.broker
    }
}
