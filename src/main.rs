//! The `hayase` binary.

/// glibc's allocator took a fifth of a shard's time with one record in each request.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    hayase::run_command_line()
}
