//! Which topics a subscription's regular expression stands for.
//!
//! Under an authorizer those are the matches that all of its subscribers may describe. The log does
//! not say who a member is. So after a load, until each has been heard, an expression takes in no topic
//! beyond those that its subscribers are already meant to have.

use std::collections::BTreeSet;

use foldhash::HashSet;
use kafka_protocol::protocol::StrBytes;

use super::Consumers;
use super::assignor::Topic;
use crate::coordinator::{Now, TopicLookup};
use crate::protocol::TopicId;
use crate::protocol::pattern::Pattern;
use crate::security::acl::{Authorizer, Operation, ResourceType};

/// Which topics a member may see.
#[derive(Default, PartialEq)]
pub(super) enum Sight {
    #[default]
    Unknown,
    All,
    Limited(Authorizer),
}

pub(super) struct Matcher {
    pub pattern: Pattern,
    /// `None` until it has been tried on the present topics.
    matched: Option<Vec<Topic>>,
    /// What has narrowed `matched`.
    audience: Audience,
}

/// The subscribers of one expression.
#[derive(Default)]
struct Audience {
    authorizers: BTreeSet<Authorizer>,
    /// The topics in their targets, if the sight of any is unknown.
    targeted: Option<HashSet<TopicId>>,
}

impl Matcher {
    pub fn new(pattern: Pattern) -> Self {
        Self {
            pattern,
            matched: None,
            audience: Audience::default(),
        }
    }

    pub fn forget(&mut self) {
        self.matched = None;
    }

    pub fn topics(&self) -> impl Iterator<Item = Topic> {
        self.matched.iter().flatten().copied()
    }

    /// A subscriber who joins costs only the checks of its own.
    fn resolve(&mut self, topics: &dyn TopicLookup, audience: Audience) {
        let mut before = std::mem::replace(&mut self.audience, audience);
        let Audience {
            authorizers,
            targeted,
        } = &self.audience;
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

impl Consumers {
    pub(super) fn learn_sight(
        &mut self,
        id: &StrBytes,
        authorizer: &Option<Authorizer>,
        now: Now<'_>,
    ) {
        if now.topics.acls_in_force().is_none() {
            return;
        }
        let sight = authorizer.clone().map_or(Sight::All, Sight::Limited);
        let contact = self.contacts.entry(id.clone()).or_default();
        if contact.sight != sight {
            contact.sight = sight;
            self.knows_topics &= self.patterns.is_empty();
        }
    }

    pub(super) fn resolve_patterns(&mut self, topics: &dyn TopicLookup) {
        let mut patterns = std::mem::take(&mut self.patterns);
        for (regex, matcher) in &mut patterns {
            let audience = topics.acls_in_force().map(|_| self.audience_of(regex));
            matcher.resolve(topics, audience.unwrap_or_default());
        }
        self.patterns = patterns;
    }

    fn audience_of(&self, regex: &StrBytes) -> Audience {
        let subscribers = self.index.subscribers.iter();
        let ids = (subscribers.filter(|(it, _)| it.regex == *regex)).flat_map(|(_, ids)| ids);
        let (mut authorizers, mut knows_all) = (BTreeSet::new(), true);
        for id in ids.clone() {
            match self.contacts.get(id).map(|contact| &contact.sight) {
                Some(Sight::All) => {}
                Some(Sight::Limited(authorizer)) => authorizers.extend([authorizer.clone()]),
                _ => knows_all = false,
            }
        }
        let targeted = (!knows_all).then(|| {
            let targets = ids.filter_map(|id| self.live.targets.get(id));
            targets
                .flat_map(|it| it.iter().map(|(topic, _)| *topic))
                .collect()
        });
        Audience {
            authorizers,
            targeted,
        }
    }
}
