//! The cluster's ACLs, indexed so that a decision allocates nothing and reads only those that name
//! its resource and its user.

use std::collections::BTreeMap;
use std::sync::Arc;

use rpds::{HashTrieMapSync, RedBlackTreeSetSync};

use super::{Acl, Filter, Hosts, Operation, PatternType, Permission, ResourceType, WILDCARD};

type NameMap<V> = HashTrieMapSync<String, V, foldhash::quality::RandomState>;

/// A set of ACLs, indexed by [`user_key`].
#[derive(Clone, Debug, Default)]
pub(super) struct AclsByUser(NameMap<BTreeMap<Arc<Acl>, Hosts>>);

impl AclsByUser {
    /// The ACLs for `user` and those for the wildcard user.
    pub fn for_user(&self, user: &str) -> impl Iterator<Item = (&Arc<Acl>, &Hosts)> {
        let keys = [user, WILDCARD].into_iter();
        let found = keys.filter_map(|key| self.0.get(key)).flatten();
        found.filter(|(acl, _)| acl.principal.starts_with("User:"))
    }

    fn insert(&mut self, acl: &Arc<Acl>) {
        let hosts = Hosts::parse(&acl.host).unwrap_or(Hosts::Nowhere);
        or_default(&mut self.0, user_key(acl)).insert(acl.clone(), hosts);
    }

    fn remove(&mut self, acl: &Acl) {
        let of_user = or_default(&mut self.0, user_key(acl));
        of_user.remove(acl);
        if of_user.is_empty() {
            self.0.remove_mut(user_key(acl));
        }
    }
}

fn user_key(acl: &Acl) -> &str {
    acl.principal.strip_prefix("User:").unwrap_or_default()
}

/// The patterns of one type of resource.
#[derive(Clone, Debug, Default)]
struct Patterns {
    literal: NameMap<AclsByUser>,
    prefixed: NameMap<AclsByUser>,
    /// How many prefixed ACLs have a prefix of each length.
    prefix_lengths: BTreeMap<usize, usize>,
    /// The ACLs of all these patterns that allow something.
    granted: AclsByUser,
}

impl Patterns {
    fn of_type(&mut self, pattern_type: PatternType) -> &mut NameMap<AclsByUser> {
        match pattern_type {
            PatternType::Literal => &mut self.literal,
            PatternType::Prefixed => &mut self.prefixed,
        }
    }
}

/// A clone shares everything.
#[derive(Clone, Debug, Default)]
pub struct Acls {
    all: RedBlackTreeSetSync<Arc<Acl>>,
    by_type: Arc<BTreeMap<ResourceType, Patterns>>,
}

impl Acls {
    pub fn count(&self) -> usize {
        self.all.size()
    }

    pub fn contains(&self, acl: &Acl) -> bool {
        self.all.contains(acl)
    }

    /// A pointer comparison: true only if no ACL differs. A clone compares equal until either is
    /// changed.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.by_type, &other.by_type)
    }

    /// In order.
    pub fn iter(&self) -> impl Iterator<Item = &Acl> {
        self.all.iter().map(|acl| &**acl)
    }

    /// In order.
    pub fn select<'a>(&'a self, filter: &'a Filter) -> Vec<&'a Acl> {
        self.candidates(filter)
            .filter(|acl| filter.selects(acl))
            .collect()
    }

    /// How many ACLs [`Acls::select`] reads. Counting stops once it is past `most`.
    pub fn cost_of(&self, filter: &Filter, most: usize) -> usize {
        match filter.resource() {
            Some(_) => self.candidates(filter).take(most + 1).count(),
            None => self.count(),
        }
    }

    fn candidates<'a>(&'a self, filter: &'a Filter) -> impl Iterator<Item = &'a Acl> {
        let resource = filter.resource();
        let (resource_type, name) = resource.unwrap_or((ResourceType::Topic, ""));
        let lowest = Acl {
            resource_type,
            name: name.to_owned(),
            pattern_type: PatternType::Literal,
            principal: String::new(),
            host: String::new(),
            operation: Operation::All,
            permission: Permission::Deny,
        };
        let rest = self.all.range::<Acl, _>(lowest..).map(|acl| &**acl);
        rest.take_while(move |acl| {
            resource.is_none_or(|it| it == (acl.resource_type, acl.name.as_str()))
        })
    }

    pub fn insert(&mut self, acl: Acl) {
        if self.contains(&acl) {
            return;
        }
        let acl = Arc::new(acl);
        self.all.insert_mut(acl.clone());
        let patterns = (Arc::make_mut(&mut self.by_type).entry(acl.resource_type)).or_default();
        if acl.pattern_type == PatternType::Prefixed {
            *patterns.prefix_lengths.entry(acl.name.len()).or_default() += 1;
        }
        if acl.permission == Permission::Allow {
            patterns.granted.insert(&acl);
        }
        or_default(patterns.of_type(acl.pattern_type), &acl.name).insert(&acl);
    }

    /// Leaves no empty pattern behind, since a resource without ACLs may be open to all.
    pub fn remove(&mut self, acl: &Acl) {
        if !self.all.remove_mut(acl) {
            return;
        }
        let patterns = (Arc::make_mut(&mut self.by_type).entry(acl.resource_type)).or_default();
        if acl.pattern_type == PatternType::Prefixed {
            *patterns.prefix_lengths.entry(acl.name.len()).or_insert(1) -= 1;
            patterns.prefix_lengths.retain(|_, count| *count > 0);
        }
        patterns.granted.remove(acl);
        let names = patterns.of_type(acl.pattern_type);
        let rules = or_default(names, &acl.name);
        rules.remove(acl);
        if rules.0.is_empty() {
            names.remove_mut(acl.name.as_str());
        }
    }

    /// The ACLs of every pattern that matches this resource.
    pub(super) fn covering(
        &self,
        kind: ResourceType,
        name: &str,
    ) -> impl Iterator<Item = &AclsByUser> {
        self.by_type
            .get(&kind)
            .into_iter()
            .flat_map(move |patterns| {
                let literals = [name, WILDCARD].into_iter();
                let lengths = patterns.prefix_lengths.range(..=name.len());
                let prefixes = lengths.filter_map(move |(&length, _)| name.get(..length));
                (literals.filter_map(|name| patterns.literal.get(name)))
                    .chain(prefixes.filter_map(|prefix| patterns.prefixed.get(prefix)))
            })
    }

    /// All ALLOW ACLs for this type of resource.
    pub(super) fn granted(&self, kind: ResourceType) -> Option<&AclsByUser> {
        Some(&self.by_type.get(&kind)?.granted)
    }
}

fn or_default<'a, V: Clone + Default>(map: &'a mut NameMap<V>, key: &str) -> &'a mut V {
    if !map.contains_key(key) {
        map.insert_mut(key.to_owned(), V::default());
    }
    map.get_mut(key).expect("it was just put there")
}
