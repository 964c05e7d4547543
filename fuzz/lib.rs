//! Joins the targets of `hayase::fuzz` to libFuzzer.

use hayase::fuzz::Target;

/// Makes the binary the fuzzer of one target.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        libfuzzer_sys::fuzz_target!(
            init: $crate::write_seeds(&hayase::fuzz::$name),
            |input: &[u8]| $crate::run(&hayase::fuzz::$name, input)
        );
    };
}

/// Into the corpus that `HAYASE_FUZZ_CORPUS` names, before libFuzzer reads it.
pub fn write_seeds(target: &Target) {
    let seeds = (target.seeds)();
    if let Some(corpus) = std::env::var_os("HAYASE_FUZZ_CORPUS") {
        for (number, seed) in seeds.iter().enumerate() {
            let path = std::path::Path::new(&corpus).join(format!("seed-{number}"));
            std::fs::write(path, seed).expect("the corpus can be written");
        }
    }
}

/// Without a sanitizer libFuzzer does not see allocations, so they are counted here.
pub fn run(target: &Target, input: &[u8]) {
    let used = allocation_counter::measure(|| _ = (target.run)(input));
    assert!(used.bytes_max <= target.max_heap_bytes, "{used:?}");
}
