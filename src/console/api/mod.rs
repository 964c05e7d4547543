//! The handlers of `/api/`. `assets/types.d.ts` describes their replies.
//!
//! Offsets and record timestamps are sent as strings, since JavaScript rounds numbers above 2^53.

pub mod changes;
mod input;
pub mod overview;
pub mod record;
mod rows;
pub mod scan;
pub mod tail;
