//! The options that every run has: its workload, its cores and its outputs.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::super::Failure;
use super::output::{cannot_write, one_line, print};
use crate::load::{DriverFile, Overrides, Report, Workload, built_in_names};
use crate::runtime::{CoreSelection, allowed_cores, stop_signals, usable_core_count, usable_cores};

#[derive(clap::Args)]
pub(super) struct RunArgs {
    #[arg(default_value = "bulk", help = format!("A file in our format or OpenMessaging's, or one of: {}", built_in_names()))]
    workload: String,
    /// The generator's cores [default: those that the broker leaves]
    #[arg(long, value_name = "N|LIST")]
    cores: Option<CoreSelection>,
    /// The cores of the broker that the run starts [default: half of those within the CPU quota]
    #[arg(long, value_name = "N|LIST")]
    broker_cores: Option<CoreSelection>,
    /// Where that broker's directory is made [default: $TMPDIR or /tmp]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// The name of this result in a comparison [default: the broker]
    #[arg(long)]
    pub label: Option<String>,
    /// Write the result, the settings and the hardware as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write a self-contained HTML report
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
}

impl RunArgs {
    /// Reads the workload, checks the outputs' paths, and installs the signal handlers.
    pub fn begin(
        &mut self,
        driver: Option<&DriverFile>,
    ) -> Result<(Workload, Arc<AtomicBool>), Failure> {
        let workload = Workload::load(&self.workload, driver, std::mem::take(&mut self.overrides))
            .map_err(one_line)?;
        for path in self.json.iter().chain(&self.html) {
            if path.is_dir() || !path.with_file_name(".").is_dir() {
                return Err(cannot_write(
                    path,
                    "that is not a file in an existing directory",
                ));
            }
        }
        let interrupted = Arc::default();
        for signal in stop_signals() {
            signal_hook::flag::register(signal, Arc::clone(&interrupted)).map_err(Failure::new)?;
        }
        Ok((workload, interrupted))
    }

    pub fn dir(&self) -> PathBuf {
        self.dir.clone().unwrap_or_else(std::env::temp_dir)
    }

    pub fn broker_cores(&self) -> Result<Vec<usize>, Failure> {
        let allowed = allowed_cores();
        match (&self.broker_cores, &self.cores) {
            (Some(chosen), _) => chosen.resolve(&allowed),
            (None, Some(CoreSelection::List(taken))) => {
                CoreSelection::All.resolve(&cores_besides(taken))
            }
            (None, _) => CoreSelection::Count(usable_core_count().div_ceil(2)).resolve(&allowed),
        }
        .map_err(Failure::new)
    }

    pub fn generator_cores(&self, broker_cores: &[usize]) -> Result<Vec<usize>, Failure> {
        let free = cores_besides(broker_cores);
        match self.cores.clone().unwrap_or_default() {
            chosen @ CoreSelection::List(_) => chosen.resolve(&allowed_cores()),
            chosen => chosen
                .resolve(&free)
                .or_else(|_| chosen.resolve(&allowed_cores())),
        }
        .map_err(Failure::new)
    }

    /// Writes every output, and fails if the run did, or broke a bound.
    pub fn conclude(&self, report: &Report) -> Result<(), Failure> {
        let written = self.write(&report.to_text(), report.to_json(), report.to_html());
        report.verdict().map_or(written, |it| Err(one_line(it)))
    }

    pub fn write(&self, text: &str, json: String, html: String) -> Result<(), Failure> {
        let mut outcome = print(text);
        for (path, text) in [(&self.json, json), (&self.html, html)] {
            if let Some(path) = path {
                outcome = outcome
                    .and(std::fs::write(path, text).map_err(|cause| cannot_write(path, cause)));
            }
        }
        outcome
    }
}

/// The allowed cores that are not `taken`, as far as the CPU quota goes. If that leaves none, the
/// cores are shared.
fn cores_besides(taken: &[usize]) -> Vec<usize> {
    let mut free = allowed_cores();
    let count = free.len();
    free.retain(|core| !taken.contains(core));
    free.truncate(usable_core_count().saturating_sub(count - free.len()));
    if free.is_empty() {
        usable_cores()
    } else {
        free
    }
}
