//! A registered broker, as an image holds it.

use uuid::Uuid;

use crate::config::Endpoint;
use crate::metadata::record::{self, Id};
use crate::protocol::NodeId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegisteredBroker {
    pub id: NodeId,
    /// False for a dedicated controller.
    pub is_broker: bool,
    pub(in crate::metadata) registration: record::Registration,
    pub(super) incarnation: Option<record::BrokerIncarnation>,
}

impl RegisteredBroker {
    /// The broker epoch, which increases with each registration.
    pub fn epoch(&self) -> i64 {
        self.registration.epoch
    }

    pub fn rack(&self) -> Option<&str> {
        self.registration.rack.as_deref()
    }

    pub fn is_fenced(&self) -> bool {
        self.registration.fenced
    }

    pub fn is_shutting_down(&self) -> bool {
        self.registration.shutting_down
    }

    /// Whether the broker may lead and be in an ISR.
    pub fn is_active(&self) -> bool {
        !self.is_fenced() && !self.is_shutting_down()
    }

    pub fn directory(&self) -> Uuid {
        Uuid::from_bytes(self.registration.directory)
    }

    pub(in crate::metadata) fn has_incarnation(&self, incarnation: Id) -> bool {
        (self.incarnation.as_ref()).is_some_and(|it| it.incarnation == incarnation)
    }

    /// The address to advertise to clients of the listener with this name.
    pub fn endpoint(&self, listener: &str) -> Option<Endpoint> {
        let found = self
            .registration
            .listeners
            .iter()
            .find(|other| other.name == listener)?;
        Some(Endpoint {
            name: found.name.clone(),
            host: found.host.clone(),
            port: found.port,
        })
    }
}
