//! Locking a mutex of the control thread.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poisoning: no update in the quorum can be left half done by a panic that the process
/// survives.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
