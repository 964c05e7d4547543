//! Puts a request's questions to the ACLs, and gives Kafka's error for a denial.
//!
//! A handler asks before it looks a resource up, so that a refusal does not tell whether it exists.

use kafka_protocol::protocol::StrBytes;

use super::api::Context;
use super::view::{HostedTopic, TopicRef, View};
use super::{coordinator, denials};
use crate::coordinator::group::{GroupCoordinator, GroupRequest};
use crate::coordinator::{Now, ReplySender};
use crate::metadata::ClusterImage;
use crate::protocol::ErrorCode;
use crate::security::acl::Operation::{self, *};
use crate::security::acl::{Authorizer, CLUSTER, ResourceType};

/// Logs a denial.
pub(super) fn check(
    authorizer: &Authorizer,
    image: &ClusterImage,
    operation: Operation,
    kind: ResourceType,
    name: &str,
) -> Result<(), ErrorCode> {
    if authorizer.allows(image.acls(), operation, kind, name) {
        return Ok(());
    }
    denials::note(
        &authorizer.principal,
        authorizer.host,
        operation,
        kind,
        name,
    );
    Err(match kind {
        ResourceType::Topic => ErrorCode::TopicAuthorizationFailed,
        ResourceType::Group => ErrorCode::GroupAuthorizationFailed,
        ResourceType::TransactionalId => ErrorCode::TransactionalIdAuthorizationFailed,
        _ => ErrorCode::ClusterAuthorizationFailed,
    })
}

impl View {
    /// [`View::topic`] for a client. An id is no secret, so an unknown one is called that.
    #[inline]
    pub fn topic_for(
        &self,
        authorizer: Option<&Authorizer>,
        operation: Operation,
        topic: &TopicRef,
    ) -> Result<&HostedTopic, ErrorCode> {
        let found = self.topic(topic);
        if let Some(authorizer) = authorizer {
            let name = match topic {
                TopicRef::Name(name) => name.as_str(),
                TopicRef::Id(_) => &*found?.topic.name,
            };
            check(
                authorizer,
                &self.image,
                operation,
                ResourceType::Topic,
                name,
            )?;
        }
        found
    }
}

impl Context {
    /// `None` if the client may do everything.
    pub(super) fn authorizer(&self) -> Option<Authorizer> {
        self.shard
            .config()
            .authorizer(&self.principal, self.peer.ip())
    }

    /// For filtering a list, or where there is another way in. A denial is not logged.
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
            check(&it, &self.shard.image(), asked, kind, name)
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

    /// Leave to create topics is given for the whole cluster, or by name.
    pub(super) fn authorize_creation(&self, topic: &str) -> Result<(), ErrorCode> {
        match self.may_on_cluster(Create) {
            true => Ok(()),
            false => self.authorize_topic(Create, topic),
        }
    }

    /// An idempotent producer gets its id if there is any topic that it could write to.
    pub(super) fn authorize_idempotence(&self) -> Result<(), ErrorCode> {
        let image = self.shard.image();
        match self.authorizer() {
            Some(it) if !it.allows_on_some(image.acls(), Write, ResourceType::Topic) => {
                self.authorize_cluster(IdempotentWrite)
            }
            _ => Ok(()),
        }
    }

    /// For what only brokers ask of each other. Unlike in Kafka, a user does not get this for
    /// lack of an authorizer or of an ACL, and a node that has proved itself needs no ACL.
    fn may_act_as_node(&self) -> bool {
        match self.authorizer() {
            // A follower's fetches commit records. Without an authorizer not even a super user may.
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
    /// The nodes' own names count as such, since a change of their password lists them there.
    pub(super) fn authorize_credential(&self, user: &str) -> Result<(), ErrorCode> {
        let config = self.shard.config();
        let listeners = &self.shard.node.listeners;
        let own = [&listeners.inter_broker, &listeners.quorum].map(|it| it.own_principal());
        let is_reserved =
            config.super_users.contains(user) || own.iter().flatten().any(|it| it.name() == user);
        match !config.has_authorizer() && is_reserved {
            true => self.authorize_operator(),
            false => Ok(()),
        }
    }

    pub(super) fn authorize_node(&self) -> Result<(), ErrorCode> {
        if self.may_act_as_node() {
            return Ok(());
        }
        denials::note(
            &self.principal,
            self.peer.ip(),
            ClusterAction,
            ResourceType::Cluster,
            CLUSTER,
        );
        Err(ErrorCode::ClusterAuthorizationFailed)
    }

    /// For what nodes may do, and whoever runs the cluster too.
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

    /// Nodes ask each other where logs end, for the lag of groups.
    pub(super) fn authorize_offsets(&self, topic: &str) -> Result<(), ErrorCode> {
        match self.may_act_as_node() {
            true => Ok(()),
            false => self.authorize_topic(Describe, topic),
        }
    }

    /// [`coordinator::ask`], if the client may do this to the group.
    pub(super) async fn ask_group<T: Send + 'static>(
        &self,
        operation: Operation,
        group: &StrBytes,
        request: impl FnOnce(ReplySender<T>) -> GroupRequest + Send + 'static,
    ) -> Result<T, ErrorCode> {
        self.authorize_group(operation, group)?;
        coordinator::ask(&self.shard, group, request).await
    }

    /// [`coordinator::visit`], if the client may do this to the group.
    pub(super) async fn visit_group<T: Send + 'static>(
        &self,
        operation: Operation,
        group: &StrBytes,
        work: impl FnOnce(&mut GroupCoordinator, Now<'_>) -> T + Send + 'static,
    ) -> Result<T, ErrorCode> {
        self.authorize_group(operation, group)?;
        coordinator::visit(&self.shard, group, work).await
    }

    /// A bit for each operation that applies to this type of resource and that the client may do.
    pub(super) fn operations(&self, kind: ResourceType, name: &str) -> i32 {
        let own: &[Operation] = match kind {
            ResourceType::Topic => &[Read, Write, Create, Delete, Alter],
            ResourceType::Group => &[Read, Delete],
            _ => &[Create, Alter, ClusterAction, IdempotentWrite],
        };
        let all = own.iter().chain(&[Describe, DescribeConfigs, AlterConfigs]);
        let allowed = all.filter(|&&operation| self.may(operation, kind, name));
        allowed.map(|&operation| 1 << operation as u32).sum()
    }

    /// [`Context::operations`] of the cluster, or the sentinel for a client that did not ask.
    pub(super) fn cluster_operations(&self, is_asked: bool) -> i32 {
        match is_asked {
            false => i32::MIN,
            true if !self.may_on_cluster(Describe) => 0,
            true => self.operations(ResourceType::Cluster, CLUSTER),
        }
    }
}
