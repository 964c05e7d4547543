//! The machine that a run was made on, as `/proc` and `/sys` describe it.

use std::fmt;
use std::fs;
use std::path::Path;

use procfs::{CpuInfo, Current, Meminfo};
use serde::{Deserialize, Serialize};

use crate::runtime::BlockDevice;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    pub cpu: String,
    /// Those that the generator's process may use.
    pub cores: usize,
    pub memory_bytes: u64,
    pub kernel: String,
    /// Of the broker's data directory, where that is known.
    pub file_system: Option<String>,
}

impl Hardware {
    pub(super) fn detect(data_dir: Option<&Path>) -> Self {
        let cpus = CpuInfo::current().ok();
        let cpu = cpus.as_ref().and_then(|cpus| cpus.model_name(0));
        Self {
            cpu: cpu.unwrap_or(std::env::consts::ARCH).to_owned(),
            cores: crate::runtime::allowed_cores().len(),
            memory_bytes: Meminfo::current().map_or(0, |memory| memory.mem_total),
            kernel: fs::read_to_string("/proc/sys/kernel/osrelease")
                .unwrap_or_default()
                .trim()
                .to_owned(),
            file_system: data_dir.and_then(|dir| BlockDevice::under(dir).ok()?.file_system()),
        }
    }
}

impl fmt::Display for Hardware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let memory_gib = self.memory_bytes as f64 / super::GIB;
        write!(
            f,
            "{}, {} cores, {memory_gib:.0} GiB, Linux {}",
            self.cpu, self.cores, self.kernel
        )?;
        self.file_system
            .iter()
            .try_for_each(|name| write!(f, ", {name}"))
    }
}
