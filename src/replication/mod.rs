//! The leader's state of one partition. No I/O.
