//! What the client subcommands print: tables, JSON and errors. Names come from brokers and other
//! clients, so none reaches a terminal with its control characters.

use std::fmt::{Display, Write as _};
use std::io::{self, BufWriter, StdoutLock, Write};

use super::Failure;
use super::progress::{with_progress, without_progress};
use crate::client;
use crate::escape::{escaped, is_unsafe};
use crate::table::{Table, TableFormat};
pub(super) use crate::tools::values::counted;

/// Why a subcommand ended early.
pub(super) enum Stop {
    /// The reader of standard output closed the pipe, as `head` does.
    PipeClosed,
    Failed(String),
    /// Becomes [`Failure::Usage`].
    Usage(String),
}

impl From<client::Error> for Stop {
    fn from(error: client::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// An error of standard output.
impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::PipeClosed,
            _ => Self::Failed(format!("cannot write the output: {error}")),
        }
    }
}

pub(super) type Output = BufWriter<StdoutLock<'static>>;

/// Runs a subcommand with buffered standard output. A closed pipe is a success.
pub(super) fn with_output(
    command: impl FnOnce(&mut Output) -> Result<(), Stop>,
) -> Result<(), Failure> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let outcome = command(&mut out);
    match outcome.and(out.flush().map_err(Stop::from)) {
        Ok(()) | Err(Stop::PipeClosed) => Ok(()),
        Err(Stop::Usage(message)) => Err(Failure::Usage(message)),
        Err(Stop::Failed(message)) => Err(Failure::new(escaped(message))),
    }
}

/// Prints a line on standard error, ignoring write errors.
pub(super) fn print_note(text: impl Display) {
    without_progress(|| _ = writeln!(io::stderr(), "{}", escaped(text)));
}

/// Prints `value` on one line.
pub(super) fn json(out: &mut impl Write, value: &impl serde::Serialize) -> io::Result<()> {
    writeln!(out, "{}", escaped_json(serde_json::to_string(value)?))
}

/// JSON itself escapes only the control characters below the space. `text` is one line of it.
pub(super) fn escaped_json(mut text: String) -> String {
    if text.contains(is_unsafe) {
        text = text.chars().fold(String::new(), |mut safe, letter| {
            let _ = if is_unsafe(letter) {
                write!(safe, "\\u{:04x}", letter as u32)
            } else {
                safe.write_char(letter)
            };
            safe
        });
    }
    text
}

/// A value for a table's cell, or a dash.
pub(super) fn or_dash(value: Option<impl Display>) -> String {
    value
        .map(|value| value.to_string())
        .filter(|text| !text.is_empty())
        .unwrap_or_else(|| "-".to_owned())
}

/// Brokers for a table's cell, as in `1,2,3`.
pub(super) fn ids(brokers: &[i32]) -> String {
    let ids: Vec<_> = brokers.iter().map(i32::to_string).collect();
    or_dash(Some(ids.join(",")))
}

/// Prints aligned columns under their headings.
pub(super) fn table<const N: usize>(
    out: &mut impl Write,
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    table_of(out, headings, rows)
}

/// Like [`table`], where options decide the columns.
pub(super) fn table_of<'a>(
    out: &mut impl Write,
    headings: impl IntoIterator<Item = &'a str>,
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
) -> io::Result<()> {
    let mut table = Table::new(usize::MAX, headings);
    rows.into_iter().for_each(|row| table.push(row));
    out.write_all(table.render(TableFormat::Text).as_bytes())
}

/// How a command shows a change before it makes it.
pub(super) struct PlanReport<'a> {
    pub execute: bool,
    /// What the user must add for `execute`.
    pub flags: &'a str,
    /// The plan as an object, if JSON was asked for. It gets the field `executed`.
    pub json: Option<serde_json::Value>,
    /// What to say afterwards.
    pub done: String,
}

impl PlanReport<'_> {
    pub fn run(
        self,
        out: &mut Output,
        show: impl FnOnce(&mut Output) -> io::Result<()>,
        apply: impl FnOnce() -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        if self.json.is_none() {
            // Exit code 0 must never hide a change that was asked for and not made.
            show(out)
                .and_then(|()| out.flush())
                .map_err(|error| match self.execute {
                    true => Stop::Failed(format!(
                        "nothing was changed, as the plan could not be shown: {error}"
                    )),
                    false => error.into(),
                })?;
        }
        let closing = match self.execute {
            true => apply().map(|()| escaped(&self.done))?,
            false => format!("Nothing was changed. Add {} to carry this out.", self.flags),
        };
        self.close(out, &format!("\n{closing}"))
    }

    /// Prints the JSON, or else `text`.
    pub fn close(self, out: &mut Output, text: &str) -> Result<(), Stop> {
        let Some(mut plan) = self.json else {
            return Ok(writeln!(out, "{text}")?);
        };
        plan["executed"] = self.execute.into();
        Ok(json(out, &plan)?)
    }
}

/// Tries every name even if one fails, and says which were deleted.
pub(super) fn delete_each(
    kind: &str,
    names: &[String],
    out: &mut Output,
    as_json: bool,
    mut delete: impl FnMut(&str) -> Result<(), client::Error>,
) -> Result<(), Stop> {
    let (mut deleted, mut failures) = (Vec::new(), Vec::new());
    for name in names {
        match with_progress(&format!("Deleting {kind} {name}"), || delete(name)) {
            Ok(()) => deleted.push(name),
            Err(error) => failures.push(error.to_string()),
        }
    }
    let printed = if as_json {
        json(out, &serde_json::json!({ "deleted": deleted }))
    } else {
        deleted
            .iter()
            .try_for_each(|name| writeln!(out, "Deleted {kind} {}.", escaped(name)))
    };
    if !failures.is_empty() {
        return Err(Stop::Failed(failures.join("; ")));
    }
    Ok(printed?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "é\u{1b}[2J\n\u{9b}\u{202e}";

    #[test]
    fn tables_escape_before_they_align() {
        let mut out = Vec::new();
        table(&mut out, ["A", "B"], [[HOSTILE.to_owned(), "1".to_owned()]]).unwrap();
        let expected = "A                           B\né\\u{1b}[2J\\n\\u{9b}\\u{202e}  1\n";
        assert_eq!(String::from_utf8(out).unwrap(), expected);
    }

    #[test]
    fn json_is_safe_to_show_and_reads_back_the_same() {
        let mut out = Vec::new();
        json(&mut out, &HOSTILE).unwrap();
        let text = String::from_utf8(out).unwrap();
        assert!(!text.trim_end().contains(is_unsafe), "{text:?}");
        assert_eq!(serde_json::from_str::<String>(&text).unwrap(), HOSTILE);
    }
}
