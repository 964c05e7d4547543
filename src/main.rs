//! The `hayase` binary.

fn main() -> std::process::ExitCode {
    hayase::run_command_line()
}
