//! Runs the share partitions of the partitions that a manager leads.
//!
//! | Module | Job |
//! |---|---|
//! | `host` | One share partition: its members, its waiting fetches, acquisitions and acknowledgements |
//! | `dead_letters` | Reports the records that are given up |
//! | `task` | Loads it, stores its changes, and runs its timers |

mod dead_letters;
mod host;
mod task;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

pub use self::host::{ShareFetch, ShareHost, ShareRead};
use super::env::Environment;
use super::state::Partition;
use crate::coordinator::share::ShareKey;
use crate::protocol::{ErrorCode, PartitionId};

/// A share partition stays loaded while a share session uses it.
pub struct Shares<E: Environment>(Rc<RefCell<BTreeMap<ShareKey, Rc<ShareHost<E>>>>>);

impl<E: Environment> Default for Shares<E> {
    fn default() -> Self {
        Self(Rc::default())
    }
}

impl<E: Environment> Shares<E> {
    pub fn get(&self, key: &ShareKey) -> Option<Rc<ShareHost<E>>> {
        self.0
            .borrow()
            .get(key)
            .filter(|it| it.is_current())
            .cloned()
    }

    pub(super) fn has_any_of(&self, id: PartitionId) -> bool {
        self.0.borrow().keys().any(|key| key.partition == id)
    }

    /// Fails unless this broker leads the partition.
    pub(super) fn get_or_load(
        &self,
        key: &ShareKey,
        partition: Rc<Partition<E>>,
    ) -> Result<Rc<ShareHost<E>>, ErrorCode> {
        if let Some(host) = self.get(key) {
            return Ok(host);
        }
        let (host, all) = (
            Rc::new(ShareHost::new(key.clone(), partition)?),
            self.0.clone(),
        );
        all.borrow_mut().insert(key.clone(), host.clone());
        let owned = host.clone();
        host.partition.env().spawn(async move {
            Box::pin(task::run(&owned)).await;
            let all = &mut *all.borrow_mut();
            if all.get(&owned.key).is_some_and(|it| Rc::ptr_eq(it, &owned)) {
                all.remove(&owned.key);
            }
        });
        Ok(host)
    }
}
