//! Gathers what the brokers log on this thread, for the trace.

use std::cell::RefCell;
use std::io;

use tracing::subscriber::DefaultGuard;

thread_local! {
    static LINES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

struct Writer;

impl io::Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line);
        LINES.with_borrow_mut(|lines| lines.push(format!("       log {}", text.trim())));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn capture() -> DefaultGuard {
    take();
    let format = tracing_subscriber::fmt()
        .with_ansi(false)
        .with_target(false);
    tracing::subscriber::set_default(format.without_time().with_writer(|| Writer).finish())
}

/// The lines since the last call.
pub fn take() -> Vec<String> {
    LINES.take()
}
