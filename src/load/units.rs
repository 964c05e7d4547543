//! Binary units, for reporting sizes and rates.

pub(super) const MIB: f64 = (1u64 << 20) as f64;
pub(super) const GIB: f64 = (1u64 << 30) as f64;
