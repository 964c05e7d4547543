//! The targets that the fuzzers in `fuzz/` run, and a smoke test of each. No other module imports
//! this one, and neither it nor the targets' bodies are compiled without `unstable-internals`.

pub use crate::config::fuzz::SETTINGS;
pub use crate::fuzz_input::Target;
pub use crate::migrate::fuzz::KRAFT;
pub use crate::protocol::FRAMES;
pub use crate::protocol::batch::fuzz::BATCHES;
pub use crate::quorum::fuzz::METADATA;
pub use crate::security::fuzz::{CREDENTIALS, SASL};
pub use crate::tools::fuzz::VALUES;

use crate::coordinator::{group, share, transaction};
use crate::fuzz_input::{Stored, byte, piece, selected};
use crate::{remote, storage};

/// Everything that is read back from a partition. The first byte selects the parser.
pub const RECOVERY: Target = Target {
    run: |mut input| match byte(&mut input) % 8 {
        0 => group::fuzz::run(&records(input)),
        1 => transaction::fuzz::run(&records(input)),
        2 => storage::fuzz::read_standalone_files(input),
        4 => storage::journal::fuzz::read_frames(input),
        5 => share::fuzz::run(&records(input)),
        _ => storage::fuzz::recover(input),
    },
    seeds: || {
        selected([
            group::fuzz::seeds(),
            transaction::fuzz::seeds(),
            storage::fuzz::standalone_file_seeds(),
            storage::fuzz::mutation_seeds(),
            storage::journal::fuzz::seeds(),
            share::fuzz::seeds(),
        ])
    },
    max_heap_bytes: 32 << 20,
};

/// Everything that is read back from a remote store. The first byte selects the parser.
pub const REMOTE: Target = Target {
    run: |mut input| match byte(&mut input) % 2 {
        0 => remote::fuzz::restore(input),
        _ => storage::fuzz::read_chunk(input),
    },
    seeds: || selected([remote::fuzz::seeds(), storage::fuzz::chunk_seeds()]),
    max_heap_bytes: 32 << 20,
};

fn records(mut input: &[u8]) -> Vec<Stored<'_>> {
    let mut records = Vec::new();
    while !input.is_empty() {
        let (key, value) = (piece(&mut input), piece(&mut input));
        records.push((key, Some(value).filter(|value| !value.is_empty())));
    }
    records
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks that the seeds are accepted, that the target's properties hold for mutations of them,
    /// and that it refuses at least one mutation.
    fn smoke_test(target: &Target) {
        let (seeds, mut rng) = ((target.seeds)(), fastrand::Rng::with_seed(1));
        for seed in &seeds {
            assert!((target.run)(seed), "{}", seed.escape_ascii());
        }
        let mut refused = 0;
        for _ in 0..300 {
            let mut mutant = seeds[rng.usize(..seeds.len())].clone();
            let at = rng.usize(..mutant.len());
            mutant[at] = rng.u8(..);
            let used = allocation_counter::measure(|| refused += u32::from(!(target.run)(&mutant)));
            assert!(used.bytes_max <= target.max_heap_bytes, "{mutant:?}");
        }
        assert!(refused > 0);
    }

    macro_rules! tests {
        ($($name:ident: $target:ident,)*) => {$(
            #[test]
            fn $name() {
                smoke_test(&$target);
            }
        )*};
    }

    tests! {
        batches: BATCHES,
        credentials: CREDENTIALS,
        frames: FRAMES,
        kraft: KRAFT,
        metadata: METADATA,
        recovery: RECOVERY,
        remote: REMOTE,
        sasl: SASL,
        settings: SETTINGS,
        values: VALUES,
    }
}
