//! Tracks a shard's connections that logged in with a stored credential, so that they are closed
//! when their user is deleted.

use std::cell::RefCell;

use foldhash::HashMap;

use crate::metadata::ClusterImage;
use crate::runtime::{self, Sender};
use crate::security::Principal;

/// Keyed by connection number. Dropping the sender wakes the connection.
#[derive(Default)]
pub struct StoredUserLogins(RefCell<HashMap<u64, (Principal, Sender<()>)>>);

impl StoredUserLogins {
    /// Completes when a later image lacks `user`.
    pub async fn user_deleted(&self, connection: u64, user: Principal) {
        struct Registration<'a>(&'a StoredUserLogins, u64);
        impl Drop for Registration<'_> {
            fn drop(&mut self) {
                self.0.0.borrow_mut().remove(&self.1);
            }
        }
        let (sender, dropped) = runtime::oneshot();
        self.0.borrow_mut().insert(connection, (user, sender));
        let _registration = Registration(self, connection);
        dropped.await;
    }

    pub fn close_deleted_users(&self, image: &ClusterImage) {
        (self.0.borrow_mut()).retain(|_, (user, _)| image.credentials(user.name()).is_some());
    }
}
