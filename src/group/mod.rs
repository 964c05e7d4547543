//! Consumer groups and committed offsets. No I/O.
