//! `hayase completions`: the script that makes a shell complete this command line.

use std::io::Write;

use super::Failure;
use super::output::with_output;

const EXAMPLES: &str = "\
Examples:
  source <(hayase completions bash)
  hayase completions zsh > ~/.zfunc/_hayase
  hayase completions fish > ~/.config/fish/completions/hayase.fish";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The shell to write the script for
    shell: clap_complete::Shell,
}

pub(super) fn run(args: Args, mut command: clap::Command) -> Result<(), Failure> {
    // The generator panics if a write fails, so it never gets the real output.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "hayase", &mut script);
    with_output(|out| Ok(out.write_all(&script)?))
}
