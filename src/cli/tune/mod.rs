//! `hayase tune`: reports the host settings that limit a broker, and changes them on request.

mod checks;
mod host;
mod sysctls;
mod undo;

use std::io::Write;
use std::path::PathBuf;

use self::host::{Host, HostChange};
use super::Failure;
use super::output::{Output, Stop, counted, with_output};
use crate::escape::escaped;

/// Inspect this host's settings, and print a fix for each that stands in a broker's way
#[derive(clap::Args)]
#[command(after_help = "\
Nothing is changed without --apply. Changes last until --undo or the next boot.

Examples:
  hayase tune --data-dir /var/lib/hayase
  sudo hayase tune --apply
  sudo hayase tune --undo")]
pub(super) struct Args {
    /// The broker's data directory, whose file system is inspected
    #[arg(long, value_name = "DIR", default_value = "./hayase-data")]
    data_dir: PathBuf,
    /// Make the changes that are marked `fix`, and note the old values
    #[arg(long)]
    apply: bool,
    /// Restore the values that --apply noted
    #[arg(long, conflicts_with = "apply")]
    undo: bool,
    /// Use the proc, sys and run folders in this directory
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
}

/// The result of one check.
struct Finding {
    subject: String,
    found: String,
    verdict: Verdict,
}

enum Verdict {
    Good,
    /// The host does not show it.
    Unknown,
    /// `--apply` can mend it.
    Fix {
        why: &'static str,
        changes: Vec<HostChange>,
    },
    /// It takes a restart, a move or a decision about security.
    Manual(String),
}

impl Finding {
    fn new(subject: &str, found: impl ToString, verdict: Verdict) -> Self {
        Self {
            subject: subject.to_owned(),
            found: found.to_string(),
            verdict,
        }
    }

    fn unknown(subject: &str) -> Self {
        Self::new(subject, "not shown by this host", Verdict::Unknown)
    }

    fn changes(&self) -> &[HostChange] {
        match &self.verdict {
            Verdict::Fix { changes, .. } => changes,
            _ => &[],
        }
    }

    fn print(&self, host: &Host, out: &mut Output) -> std::io::Result<()> {
        let (mark, advice) = match &self.verdict {
            Verdict::Good => ("ok", None),
            Verdict::Unknown => ("-", None),
            Verdict::Fix { why, .. } => ("fix", Some(*why)),
            Verdict::Manual(advice) => ("manual", Some(advice.as_str())),
        };
        writeln!(out, "{mark:7} {}: {}", self.subject, escaped(&self.found))?;
        let commands = self.changes().iter().map(|change| {
            let path = host.path(&change.file);
            format!("echo '{}' > {}", change.to, path.display())
        });
        (advice.map(str::to_owned).into_iter().chain(commands))
            .try_for_each(|line| writeln!(out, "{:9} {}", "", escaped(line)))
    }
}

pub(super) fn run(args: Args) -> Result<(), Failure> {
    let host = Host::at(args.root).map_err(Failure::new)?;
    if args.undo {
        return report(undo::undo(&host), "There is nothing to undo.");
    }
    let findings = checks::inspect(&host, &args.data_dir);
    with_output(|out| {
        for finding in &findings {
            finding.print(&host, out)?;
        }
        let count = |is: fn(&Verdict) -> bool| findings.iter().filter(|it| is(&it.verdict)).count();
        let fixes = count(|verdict| matches!(verdict, Verdict::Fix { .. }));
        let manual = count(|verdict| matches!(verdict, Verdict::Manual(_)));
        let fixes = counted(fixes, "finding");
        Ok(writeln!(
            out,
            "\n{fixes} for --apply, and {manual} to mend by hand."
        )?)
    })?;
    if !args.apply {
        return Ok(());
    }
    let changes = findings.iter().flat_map(Finding::changes).cloned();
    report(
        undo::apply(&host, changes.collect()),
        "There is nothing to apply.",
    )
}

/// Printing comes after the work, so that a closed pipe cannot cut the work short.
fn report(outcome: Result<undo::ChangeResults, String>, if_empty: &str) -> Result<(), Failure> {
    let undo::ChangeResults { done, failed } = outcome.map_err(Failure::new)?;
    with_output(|out| -> Result<(), Stop> {
        if done.is_empty() && failed.is_empty() {
            writeln!(out, "{if_empty}")?;
        }
        Ok((done.iter()).try_for_each(|line| writeln!(out, "{}", escaped(line)))?)
    })?;
    match failed.is_empty() {
        true => Ok(()),
        false => Err(Failure::new(escaped(failed.join("; ")))),
    }
}
