//! The broker's log on standard error, and the panic hook.
//!
//! Messages contain names that clients chose. This is the one place that escapes each message to a
//! single line of plain text.

use std::backtrace::Backtrace;
use std::io::{self, IsTerminal, Write};

use tracing::{Level, error};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::debug_fn;
use tracing_subscriber::prelude::*;
use tracing_subscriber::reload;

use super::output::escaped_json;
use crate::escape::escaped;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

pub(super) fn start(format: LogFormat, detail: LogLevel) {
    let level = match detail {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let layer = tracing_subscriber::fmt::layer()
        .with_target(false)
        .log_internal_errors(false);
    let layer = match format {
        LogFormat::Text => layer
            .with_ansi(io::stderr().is_terminal())
            .fmt_fields(debug_fn(|line, field, value| {
                let value = escaped(format_args!("{value:?}"));
                match field.name() {
                    "message" => line.write_str(&value),
                    name => write!(line, " {name}={value}"),
                }
            }))
            .with_writer(io::stderr)
            .boxed(),
        LogFormat::Json => (layer.json().flatten_event(true))
            .with_writer(|| JsonLines)
            .boxed(),
    };
    let (filter, handle) = reload::Layer::new(Targets::new().with_target("hayase", level));
    tracing_subscriber::registry()
        .with(layer)
        .with(filter)
        .init();
    let apply = move |levels| drop(handle.reload(Targets::new().with_targets(levels)));
    crate::log_levels::install(level.into(), Box::new(apply));
}

/// A writer that gets one whole event per call.
struct JsonLines;

impl Write for JsonLines {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = escaped_json(String::from_utf8_lossy(event.trim_ascii_end()).into_owned());
        io::stderr().write_all(format!("{line}\n").as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Aborts the process on any panic. A broker with a dead thread or task would look healthy and
/// never answer some requests. The hook runs before any executor can catch the panic.
pub(super) fn abort_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        let thread = std::thread::current();
        let place = panic.location().map(ToString::to_string);
        error!(
            "thread {} panicked at {}: {}. This is a bug; the broker aborts",
            thread.name().unwrap_or("without a name"),
            place.unwrap_or_default(),
            panic.payload_as_str().unwrap_or_default(),
        );
        for line in Backtrace::force_capture().to_string().lines() {
            error!("{line}");
        }
        std::process::abort();
    }));
}
