//! A shard's connections that logged in with a stored credential. They end when their user is deleted.

use std::cell::RefCell;

use foldhash::HashMap;

use crate::metadata::ClusterImage;
use crate::runtime::{self, Sender};
use crate::security::Principal;

/// By the connection's number. Dropping the sender wakes the connection.
#[derive(Default)]
pub struct Logins(RefCell<HashMap<u64, (Principal, Sender<()>)>>);

impl Logins {
    /// Completes when a later image lacks `user`.
    pub(super) async fn user_deleted(&self, connection: u64, user: Principal) {
        struct Registration<'a>(&'a Logins, u64);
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

    pub fn end_those_of_deleted_users(&self, image: &ClusterImage) {
        (self.0.borrow_mut()).retain(|_, (user, _)| image.credentials(user.name()).is_some());
    }
}
