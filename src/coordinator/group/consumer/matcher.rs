//! Resolves the regular expression of a subscription to topics.
//!
//! With an authorizer, a topic matches only if every subscriber may describe it. The log does not
//! store principals. So after a load, until every subscriber has sent a heartbeat, an expression
//! matches only topics that are already in the subscribers' target assignments.

use std::collections::BTreeSet;

use foldhash::HashSet;
use kafka_protocol::protocol::StrBytes;

use super::ConsumerGroup;
use super::assignor::TopicIdAndSize;
use crate::coordinator::{Now, TopicLookup};
use crate::protocol::TopicId;
use crate::protocol::pattern::Pattern;
use crate::security::acl::{Authorizer, Operation, ResourceType};

/// Which topics a member may see.
#[derive(Default, PartialEq)]
pub(super) enum TopicAccess {
    #[default]
    Unknown,
    All,
    Limited(Authorizer),
}

pub(super) struct RegexMatcher {
    pub pattern: Pattern,
    /// `None` until the pattern has been matched against the current topics.
    matched: Option<Vec<TopicIdAndSize>>,
    /// The access rights by which `matched` was filtered.
    access: SubscriberAccess,
}

/// The access rights of the subscribers of one expression.
#[derive(Default)]
struct SubscriberAccess {
    authorizers: BTreeSet<Authorizer>,
    /// The topics in the subscribers' target assignments, if the access of any subscriber is
    /// unknown.
    targeted: Option<HashSet<TopicId>>,
}

impl RegexMatcher {
    pub fn new(pattern: Pattern) -> Self {
        Self {
            pattern,
            matched: None,
            access: SubscriberAccess::default(),
        }
    }

    pub fn forget(&mut self) {
        self.matched = None;
    }

    pub fn topics(&self) -> impl Iterator<Item = TopicIdAndSize> {
        self.matched.iter().flatten().copied()
    }

    /// Incremental: a new subscriber costs only its own ACL checks.
    fn resolve(&mut self, topics: &dyn TopicLookup, access: SubscriberAccess) {
        let mut before = std::mem::replace(&mut self.access, access);
        let SubscriberAccess {
            authorizers,
            targeted,
        } = &self.access;
        if before.targeted.is_some() || !before.authorizers.is_subset(authorizers) {
            self.matched = None;
        }
        let matched = self.matched.get_or_insert_with(|| {
            before.authorizers.clear();
            let matched = topics.all().filter(|(name, _)| self.pattern.matches(name));
            matched.map(|(_, topic)| topic).collect()
        });
        let Some(acls) = topics.acls_in_force() else {
            return;
        };
        let newcomers: Vec<_> = authorizers.difference(&before.authorizers).collect();
        matched.retain(|(id, _)| {
            let name = topics.name_of(*id).unwrap_or_default();
            let sees =
                |it: &&Authorizer| it.allows(acls, Operation::Describe, ResourceType::Topic, name);
            targeted.as_ref().is_none_or(|it| it.contains(id)) && newcomers.iter().all(sees)
        });
    }
}

impl ConsumerGroup {
    pub(super) fn update_topic_access(
        &mut self,
        id: &StrBytes,
        authorizer: &Option<Authorizer>,
        now: Now<'_>,
    ) {
        if now.topics.acls_in_force().is_none() {
            return;
        }
        let topic_access = authorizer
            .clone()
            .map_or(TopicAccess::All, TopicAccess::Limited);
        let session = self.sessions.entry(id.clone()).or_default();
        if session.topic_access != topic_access {
            session.topic_access = topic_access;
            self.are_topics_current &= self.patterns.is_empty();
        }
    }

    pub(super) fn resolve_patterns(&mut self, topics: &dyn TopicLookup) {
        let mut patterns = std::mem::take(&mut self.patterns);
        for (regex, matcher) in &mut patterns {
            let access = topics
                .acls_in_force()
                .map(|_| self.subscriber_access(regex));
            matcher.resolve(topics, access.unwrap_or_default());
        }
        self.patterns = patterns;
    }

    fn subscriber_access(&self, regex: &StrBytes) -> SubscriberAccess {
        let subscribers = self.index.subscribers.iter();
        let ids = (subscribers.filter(|(it, _)| it.regex == *regex)).flat_map(|(_, ids)| ids);
        let (mut authorizers, mut knows_all) = (BTreeSet::new(), true);
        for id in ids.clone() {
            match self.sessions.get(id).map(|session| &session.topic_access) {
                Some(TopicAccess::All) => {}
                Some(TopicAccess::Limited(authorizer)) => authorizers.extend([authorizer.clone()]),
                _ => knows_all = false,
            }
        }
        let targeted = (!knows_all).then(|| {
            let targets = ids.filter_map(|id| self.live.targets.get(id));
            targets
                .flat_map(|it| it.iter().map(|(topic, _)| *topic))
                .collect()
        });
        SubscriberAccess {
            authorizers,
            targeted,
        }
    }
}
