//! Where Hayase answers otherwise than Kafka, and why. `docs/compatibility.md` tells users the same.

pub struct Difference {
    pub why: &'static str,
    /// Patterns for `scene/step vN field: Kafka's value -> ours`. Each must match something.
    pub lines: &'static [&'static str],
}

pub const ALLOWED: &[Difference] = &[];
