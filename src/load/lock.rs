//! Locking for the state that the generator's threads share.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poisoning: a panic fails the run, so the data only feeds partial results.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
