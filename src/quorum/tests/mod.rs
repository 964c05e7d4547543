//! Tests of the quorum, on real files.

mod faults;

pub use faults::Faults;
