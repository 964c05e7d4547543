//! What the fuzz targets share: their type, and the framing of their inputs.
//!
//! Each target's body is a `fuzz.rs` beside the parser that it tests, and `crate::fuzz` lists them.

/// One fuzz target. It panics when one of its properties fails.
pub struct Target {
    /// Returns whether the input was accepted, as a whole or in part.
    pub run: fn(&[u8]) -> bool,
    /// Valid inputs, made by our own encoders.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// What an input of a few KiB may have allocated at a time.
    pub max_heap_bytes: u64,
}

/// Takes the next byte, or 0 once the input is exhausted.
pub(crate) fn byte(input: &mut &[u8]) -> u8 {
    input.split_off_first().copied().unwrap_or_default()
}

/// Takes a length of one byte, and that many bytes or all that are left.
pub(crate) fn piece<'a>(input: &mut &'a [u8]) -> &'a [u8] {
    let length = usize::from(byte(input)).min(input.len());
    input.split_off(..length).unwrap_or_default()
}

/// The inverse of [`piece`], for building seeds.
pub(crate) fn pieces<'a>(all: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let framed = |piece: &[u8]| {
        let length = u8::try_from(piece.len()).expect("a seed's pieces are short");
        [&[length], piece].concat()
    };
    all.into_iter().flat_map(framed).collect()
}

/// The seeds of several parsers, each behind a byte with its parser's index.
pub(crate) fn selected(parsers: impl IntoIterator<Item = Vec<Vec<u8>>>) -> Vec<Vec<u8>> {
    let with_selector = |(index, seeds): (u8, Vec<Vec<u8>>)| {
        (seeds.into_iter()).map(move |seed| [&[index][..], &seed].concat())
    };
    (0..).zip(parsers).flat_map(with_selector).collect()
}

/// A coordinator's record: a key, and a value unless it is a tombstone.
pub(crate) type Stored<'a> = (&'a [u8], Option<&'a [u8]>);
