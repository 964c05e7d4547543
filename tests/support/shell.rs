//! The subcommands that are clients, run as a user runs them.

use std::io::Write;
use std::process::{Child, Command, ExitStatus, Stdio};

use serde_json::Value;

use super::{hayase, wait_for};

/// Holds the bootstrap servers.
pub struct Shell(pub String);

/// Ends a command that a failing test leaves running.
pub struct Running(pub Child);

impl Running {
    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        wait_for("the command to end", || self.0.try_wait().unwrap())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

impl Shell {
    pub fn command(&self, line: &str) -> Command {
        let mut command = hayase();
        command.args(line.split(' ')).args(["-b", &self.0]);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    /// Checks the exit code. Returns standard output after a success, and otherwise standard error.
    #[track_caller]
    pub fn run(&self, line: &str, input: &[u8], code: i32) -> String {
        let mut child = self.command(line).spawn().unwrap();
        // A command that fails may not read its input.
        let _ = child.stdin.take().unwrap().write_all(input);
        let output = child.wait_with_output().unwrap();
        let [out, errors] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        assert_eq!(output.status.code(), Some(code), "{line}: {errors}");
        if code == 0 { out } else { errors }
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        self.run(line, b"", 0)
    }

    /// For a command that succeeds with `message` on standard error. Returns standard output.
    #[track_caller]
    pub fn warns(&self, line: &str, message: &str) -> String {
        let output = self.command(line).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && errors.contains(message),
            "{line}: {errors}"
        );
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{line} --json"))).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, line: &str, code: i32, message: &str) {
        let errors = self.run(line, b"", code);
        assert!(errors.contains(message), "{line}: {errors}");
    }
}
