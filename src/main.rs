//! The `hayase` binary.

use hayase::CountingAllocator;
use mimalloc::MiMalloc;

/// glibc's allocator took a fifth of a shard's time with one record in each request.
#[global_allocator]
static ALLOCATOR: CountingAllocator<MiMalloc> = CountingAllocator(MiMalloc);

fn main() -> std::process::ExitCode {
    hayase::run_command_line()
}
