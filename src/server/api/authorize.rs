//! The authorization checks of the request handlers.
//!
//! A handler authorizes before it looks a resource up, so that a denial does not reveal whether the
//! resource exists.

use kafka_protocol::protocol::StrBytes;

use super::RequestContext;
use crate::coordinator::group::{GroupCoordinator, GroupRequest};
use crate::coordinator::{Now, ReplySender};
use crate::server::auth;
use crate::server::coordinators;

use crate::protocol::ErrorCode;
use crate::security::acl::Operation::{self, *};
use crate::security::acl::{Authorizer, CLUSTER, ResourceType};

impl RequestContext {
    /// `None` if the client may do everything.
    pub(super) fn authorizer(&self) -> Option<Authorizer> {
        self.shard
            .config()
            .authorizer(&self.principal, self.peer.ip())
    }

    /// For filtering a list, or when another permission would also do. A denial is not logged.
    pub(super) fn may(&self, operation: Operation, kind: ResourceType, name: &str) -> bool {
        (self.authorizer())
            .is_none_or(|it| it.allows(self.shard.image().acls(), operation, kind, name))
    }

    pub(super) fn may_on_cluster(&self, operation: Operation) -> bool {
        self.may(operation, ResourceType::Cluster, CLUSTER)
    }

    pub(super) fn may_see_topic(&self, name: &str) -> bool {
        self.may(Describe, ResourceType::Topic, name)
    }

    fn authorize(&self, asked: Operation, kind: ResourceType, name: &str) -> Result<(), ErrorCode> {
        (self.authorizer()).map_or(Ok(()), |it| {
            auth::authorize(&it, &self.shard.image(), asked, kind, name)
        })
    }

    pub(super) fn authorize_cluster(&self, operation: Operation) -> Result<(), ErrorCode> {
        self.authorize(operation, ResourceType::Cluster, CLUSTER)
    }

    pub(super) fn authorize_topic(&self, asked: Operation, name: &str) -> Result<(), ErrorCode> {
        self.authorize(asked, ResourceType::Topic, name)
    }

    pub(super) fn authorize_group(&self, asked: Operation, id: &str) -> Result<(), ErrorCode> {
        self.authorize(asked, ResourceType::Group, id)
    }

    pub(super) fn authorize_transaction(
        &self,
        asked: Operation,
        id: &str,
    ) -> Result<(), ErrorCode> {
        self.authorize(asked, ResourceType::TransactionalId, id)
    }

    /// Creating a topic needs Create on the cluster, or on the topic's name.
    pub(super) fn authorize_creation(&self, topic: &str) -> Result<(), ErrorCode> {
        match self.may_on_cluster(Create) {
            true => Ok(()),
            false => self.authorize_topic(Create, topic),
        }
    }

    /// An idempotent producer needs Write on any topic, or IdempotentWrite on the cluster.
    pub(super) fn authorize_idempotence(&self) -> Result<(), ErrorCode> {
        let image = self.shard.image();
        match self.authorizer() {
            Some(it) if !it.allows_on_some(image.acls(), Write, ResourceType::Topic) => {
                self.authorize_cluster(IdempotentWrite)
            }
            _ => Ok(()),
        }
    }

    /// For inter-broker requests. Unlike in Kafka, the absence of an authorizer or of an ACL does
    /// not grant this to a user, and an authenticated node needs no ACL.
    pub(super) fn may_act_as_node(&self) -> bool {
        match self.authorizer() {
            // A follower's fetches advance the high watermark, so without an authorizer even a
            // super user is denied.
            None => self.is_node || self.shard.config().has_authorizer(),
            Some(_) if self.is_node && !self.principal.is_anonymous() => true,
            Some(mut authorizer) => {
                authorizer.allows_unlisted &= self.is_node;
                let image = self.shard.image();
                authorizer.allows(image.acls(), ClusterAction, ResourceType::Cluster, CLUSTER)
            }
        }
    }

    /// Without an authorizer anyone may set passwords, and must not become a super user that way.
    /// The nodes' own principals are protected too, since rotating their password lists them in
    /// `super.users`.
    pub(super) fn authorize_credential(&self, user: &str) -> Result<(), ErrorCode> {
        let config = self.shard.config();
        let listeners = &self.shard.node.listeners;
        let nodes = [&listeners.inter_broker, &listeners.quorum].map(|it| it.own_principal());
        let is_reserved =
            config.super_users.contains(user) || nodes.iter().flatten().any(|it| it.name() == user);
        match !config.has_authorizer() && is_reserved {
            true => self.authorize_operator(),
            false => Ok(()),
        }
    }

    pub(super) fn authorize_node(&self) -> Result<(), ErrorCode> {
        if self.may_act_as_node() {
            return Ok(());
        }
        auth::log_denial(
            &self.principal,
            self.peer.ip(),
            ClusterAction,
            ResourceType::Cluster,
            CLUSTER,
        );
        Err(ErrorCode::ClusterAuthorizationFailed)
    }

    /// For requests that both nodes and the cluster's operators may make.
    pub(super) fn authorize_operator(&self) -> Result<(), ErrorCode> {
        let config = self.shard.config();
        let is_operator = match config.has_authorizer() {
            true => self.may_on_cluster(Alter),
            false => config.super_users.contains(self.principal.name()),
        };
        match is_operator {
            true => Ok(()),
            false => self.authorize_node(),
        }
    }

    /// Nodes may list any topic's offsets, which they need to compute group lag.
    pub(super) fn authorize_offsets(&self, topic: &str) -> Result<(), ErrorCode> {
        match self.may_act_as_node() {
            true => Ok(()),
            false => self.authorize_topic(Describe, topic),
        }
    }

    /// [`coordinators::ask_group`], after authorizing `operation` on the group.
    pub(super) async fn ask_group<T: Send + 'static>(
        &self,
        operation: Operation,
        group: &StrBytes,
        request: impl FnOnce(ReplySender<T>) -> GroupRequest + Send + 'static,
    ) -> Result<T, ErrorCode> {
        self.authorize_group(operation, group)?;
        coordinators::ask_group(&self.shard, group, request).await
    }

    /// [`coordinators::with_group`], after authorizing `operation` on the group.
    pub(super) async fn with_group<T: Send + 'static>(
        &self,
        operation: Operation,
        group: &StrBytes,
        work: impl FnOnce(&mut GroupCoordinator, Now<'_>) -> T + Send + 'static,
    ) -> Result<T, ErrorCode> {
        self.authorize_group(operation, group)?;
        coordinators::with_group(&self.shard, group, work).await
    }

    /// Kafka's `authorized_operations`: one bit for each operation that applies to this resource
    /// type and that the client may perform.
    pub(super) fn operations(&self, kind: ResourceType, name: &str) -> i32 {
        let specific: &[Operation] = match kind {
            ResourceType::Topic => &[Read, Write, Create, Delete, Alter],
            ResourceType::Group => &[Read, Delete],
            _ => &[Create, Alter, ClusterAction, IdempotentWrite],
        };
        let all = specific
            .iter()
            .chain(&[Describe, DescribeConfigs, AlterConfigs]);
        let allowed = all.filter(|&&operation| self.may(operation, kind, name));
        allowed.map(|&operation| 1 << operation as u32).sum()
    }

    /// [`RequestContext::operations`] of the cluster, or the sentinel for a client that did not ask.
    pub(super) fn cluster_operations(&self, is_asked: bool) -> i32 {
        match is_asked {
            false => i32::MIN,
            true if !self.may_on_cluster(Describe) => 0,
            true => self.operations(ResourceType::Cluster, CLUSTER),
        }
    }
}
