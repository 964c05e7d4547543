//! What the fuzzers in `fuzz/` run. Each target's body lies beside the parser that it tries, and
//! panics when one of its properties fails.

pub use crate::config::fuzz::SETTINGS;
pub use crate::protocol::FRAMES;
pub use crate::protocol::batch::fuzz::BATCHES;
pub use crate::quorum::fuzz::METADATA;
pub use crate::security::fuzz::SASL;

use crate::{group, storage, transaction};

pub struct Target {
    /// Returns whether the input was accepted, as a whole or in part.
    pub run: fn(&[u8]) -> bool,
    /// Valid inputs, made by our own encoders.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// What an input of a few KiB may have allocated at a time.
    pub max_heap_bytes: u64,
}

/// All that is read back from a partition. The first byte says which part.
pub const RECOVERY: Target = Target {
    run: |mut input| match byte(&mut input) % 8 {
        0 => group::fuzz::run(&records(input)),
        1 => transaction::fuzz::run(&records(input)),
        2 => storage::fuzz::read_lone_files(input),
        _ => storage::fuzz::recover(input),
    },
    seeds: || {
        let parts = [
            group::fuzz::seeds(),
            transaction::fuzz::seeds(),
            storage::fuzz::lone_files(),
            storage::fuzz::harms(),
        ];
        let behind = |(part, seeds): (u8, Vec<Vec<u8>>)| {
            (seeds.into_iter()).map(move |seed| [&[part][..], &seed].concat())
        };
        (0..).zip(parts).flat_map(behind).collect()
    },
    max_heap_bytes: 32 << 20,
};

/// Takes the next byte. An input that has run out goes on with zeros.
pub(crate) fn byte(input: &mut &[u8]) -> u8 {
    input.split_off_first().copied().unwrap_or_default()
}

/// Takes a length of one byte, and that many bytes or all that are left.
pub(crate) fn piece<'a>(input: &mut &'a [u8]) -> &'a [u8] {
    let length = usize::from(byte(input)).min(input.len());
    input.split_off(..length).unwrap_or_default()
}

/// What [`piece`] takes apart again.
pub(crate) fn pieces<'a>(all: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let framed = |piece: &[u8]| {
        let length = u8::try_from(piece.len()).expect("a seed's pieces are short");
        [&[length], piece].concat()
    };
    all.into_iter().flat_map(framed).collect()
}

/// A coordinator's record: a key, and a value unless it is a tombstone.
pub(crate) type Stored<'a> = (&'a [u8], Option<&'a [u8]>);

fn records(mut input: &[u8]) -> Vec<Stored<'_>> {
    let mut records = Vec::new();
    while !input.is_empty() {
        let (key, value) = (piece(&mut input), piece(&mut input));
        records.push((key, Some(value).filter(|value| !value.is_empty())));
    }
    records
}

/// The input that stands for these records.
pub(crate) fn from_records(records: &[crate::protocol::fields::Encoded]) -> Vec<u8> {
    let both = records.iter();
    pieces(both.flat_map(|it| [&it.key[..], it.value.as_deref().unwrap_or_default()]))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Also shows that the target's properties hold near its seeds, and that it refuses something.
    fn try_out(target: &Target) {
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
                try_out(&$target);
            }
        )*};
    }

    tests! {
        batches: BATCHES,
        frames: FRAMES,
        metadata: METADATA,
        recovery: RECOVERY,
        sasl: SASL,
        settings: SETTINGS,
    }
}
