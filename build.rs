//! Gives the binary its version, with the commit that it is built from where that is known.

use std::env::var;
use std::path::Path;
use std::process::Command;

/// A copy of the sources inside another project's checkout must not take that one's commit.
fn checked_out_commit() -> Option<String> {
    let arguments = ["describe", "--always", "--dirty", "--exclude=*"];
    let git = Path::new(".git")
        .exists()
        .then(|| Command::new("git").args(arguments).output());
    let output = git?.ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}

fn main() {
    // A commit that changes none of these gives the same binary, and so causes no new build.
    for path in ["src", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={path}");
    }
    println!("cargo::rerun-if-env-changed=SOURCE_COMMIT");
    let commit = var("SOURCE_COMMIT").ok().or_else(checked_out_commit);
    let suffix = commit
        .filter(|it| !it.is_empty())
        .map(|it| format!(" ({it})"));
    let version = env!("CARGO_PKG_VERSION");
    println!(
        "cargo::rustc-env=BUILD_VERSION={version}{}",
        suffix.unwrap_or_default()
    );
}
