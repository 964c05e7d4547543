//! A line of progress on standard error. It shows only on a terminal, and only once an operation has
//! lasted a moment.

use std::io::IsTerminal;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::escape::escaped;

const DELAY: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(100);

/// The line that notes must be printed around.
static SHOWN: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// Clears its line when it is dropped.
pub(super) struct Progress {
    bar: ProgressBar,
    /// The thread that draws, until the sender is dropped.
    drawing: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Progress {
    /// For a count of `unit`, towards `total` if that is known.
    pub fn counting(doing: &str, unit: &str, total: Option<u64>) -> Self {
        let count = match total {
            Some(_) => "{bar:24} {human_pos} of {human_len}",
            None => "{human_pos}",
        };
        Self::start(doing, &format!("{count} {unit}, {{elapsed}}"), total)
    }

    /// Shows nothing.
    pub fn hidden() -> Self {
        Self {
            bar: ProgressBar::hidden(),
            drawing: None,
        }
    }

    fn start(doing: &str, details: &str, total: Option<u64>) -> Self {
        if !std::io::stderr().is_terminal() {
            return Self::hidden();
        }
        let style = ProgressStyle::with_template(&format!("{{spinner}} {{msg}}: {details}"));
        let bar = ProgressBar::with_draw_target(total, ProgressDrawTarget::hidden())
            .with_style(style.expect("the template is valid"))
            .with_message(escaped(doing));
        *shown() = Some(bar.clone());
        let ((stop, stopped), drawn) = (mpsc::channel(), bar.clone());
        let thread = std::thread::spawn(move || {
            let goes_on = |wait| stopped.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
            if goes_on(DELAY) {
                drawn.set_draw_target(ProgressDrawTarget::stderr());
                while goes_on(TICK) {
                    drawn.tick();
                }
            }
        });
        Self {
            bar,
            drawing: Some((stop, thread)),
        }
    }

    pub fn set(&self, count: u64) {
        if self.drawing.is_some() {
            self.bar.set_position(count);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.drawing.take() {
            drop(stop);
            let _ = thread.join();
            self.bar.finish_and_clear();
            *shown() = None;
        }
    }
}

fn shown() -> MutexGuard<'static, Option<ProgressBar>> {
    SHOWN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Says what it is `doing` while `work` runs, which must not print to standard output.
pub(super) fn with_progress<T>(doing: &str, work: impl FnOnce() -> T) -> T {
    let _progress = Progress::start(doing, "{elapsed}", None);
    work()
}

/// Takes the line of progress away while `print` runs.
pub(super) fn without_progress(print: impl FnOnce()) {
    match &*shown() {
        Some(bar) => bar.suspend(print),
        None => print(),
    }
}
