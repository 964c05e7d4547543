//! Finds the coordinator of a group or a transactional id, and connects to it.

use std::time::{Duration, Instant};

use kafka_protocol::messages::FindCoordinatorRequest;

use super::cluster::{ClusterClient, LinkId};
use super::no_later_than;
use super::wire::ResponseFrame;
use crate::client::Error;

/// How long a coordinator may be out of reach before the client asks whether it has moved.
const FIND_AGAIN_AFTER: Duration = Duration::from_millis(500);

/// The request that can be sent now.
pub(super) enum Route {
    Coordinator(LinkId),
    /// FindCoordinator, on [`LinkId::ANY`].
    Find,
}

#[derive(Default)]
pub(super) struct CoordinatorLink {
    link: Option<LinkId>,
    /// When to ask for the coordinator again, if it still cannot be reached.
    find_again_at: Option<Instant>,
}

impl CoordinatorLink {
    /// `None` while a connection is being made.
    pub fn route<T>(
        &mut self,
        cluster: &mut ClusterClient<T>,
        now: Instant,
        due: &mut Option<Instant>,
    ) -> Option<Route> {
        if let Some(link) = self.link {
            if cluster.ensure_connected(link) {
                self.find_again_at = None;
                return Some(Route::Coordinator(link));
            }
            let again_at = *self.find_again_at.get_or_insert(now + FIND_AGAIN_AFTER);
            if now < again_at {
                no_later_than(due, again_at);
                return None;
            }
        }
        cluster.ensure_connected(LinkId::ANY).then(|| {
            self.find_again_at = None;
            Route::Find
        })
    }

    pub fn on_found<T>(
        &mut self,
        cluster: &mut ClusterClient<T>,
        body: ResponseFrame,
        now: Instant,
    ) -> Result<(), Error> {
        let reply = body.decode::<FindCoordinatorRequest>()?;
        Error::check(reply.error_code, reply.error_message.as_deref())?;
        self.link = Some(cluster.link_to(*reply.node_id, &reply.host, reply.port, now));
        Ok(())
    }

    pub fn forget(&mut self) {
        self.link = None;
    }
}
