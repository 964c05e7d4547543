//! `hayase acl`: who may do what.

use std::collections::BTreeSet;
use std::fmt::Debug;

use clap::builder::NonEmptyStringValueParser;
use serde_json::json;

use super::Failure;
use super::options::AdminArgs;
use super::output::{Output, Stop, json, table};
use crate::escape::lower_words;
use crate::metadata::check_topic_name;
use crate::security::acl::{
    Acl, CLUSTER, Filter, Hosts, Operation, PatternFilter, PatternType, Permission, ResourceType,
};

const EVERY_HOST: &str = "*";

pub(super) const EXAMPLES: &str = "\
Examples:
  hayase acl add --allow alice --producer --topic orders
  hayase acl add --allow bob --consumer --topic orders --group billing
  hayase acl add --deny bob --operation read,describe --topic secret- --prefixed
  hayase acl list --topic orders
  hayase acl remove --allow alice --producer --topic orders";

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Add an ACL for each principal, host, operation and resource
    #[command(after_help = "Example:\n  hayase acl add --allow ops --operation describe --cluster")]
    Add(Rules),
    /// Remove the ACLs that the same options add. With no operation named, remove those of any
    /// operation and host, and with no resource either, all of the principal's
    #[command(after_help = "Example:\n  hayase acl remove --allow alice")]
    Remove(Rules),
    /// List all ACLs, or those that apply to some resources, with wildcards and prefixes
    #[command(after_help = "Example:\n  hayase acl list --principal alice --json")]
    List {
        /// Only those that name this principal
        #[arg(long, value_parser = parse_principal)]
        principal: Option<String>,
        #[command(flatten)]
        resources: Resources,
    },
}

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("principals").required(true).multiple(true)))]
pub(super) struct Rules {
    /// Whom to allow: alice, User:alice, or * for everyone (repeatable)
    #[arg(long, alias = "allow-principal", group = "principals", value_name = "PRINCIPAL", value_parser = parse_principal)]
    allow: Vec<String>,
    /// Whom to deny, whatever else allows them (repeatable)
    #[arg(long, alias = "deny-principal", group = "principals", value_name = "PRINCIPAL", value_parser = parse_principal)]
    deny: Vec<String>,
    /// Only from this address, or range such as 10.0.0.0/8 (repeatable) [default: *]
    #[arg(long, value_name = "IP")]
    host: Vec<String>,
    /// all, read, write, create, delete, alter, describe, describe-configs, alter-configs,
    /// cluster-action or idempotent-write, separated by commas
    #[arg(short, long, value_delimiter = ',', value_parser = parse_operation, conflicts_with_all = ["producer", "consumer"])]
    operation: Vec<Operation>,
    /// Write, describe and create the topics; write and describe the transactional ids
    #[arg(long, requires = "topic", conflicts_with = "cluster")]
    producer: bool,
    /// Read and describe the topics, and read the groups
    #[arg(long, requires_all = ["topic", "group"], conflicts_with = "cluster")]
    consumer: bool,
    #[command(flatten)]
    resources: Resources,
    /// The names are the starts of names
    #[arg(long, conflicts_with = "cluster")]
    prefixed: bool,
}

#[derive(clap::Args)]
pub(super) struct Resources {
    /// A topic, or * for all (repeatable)
    #[arg(short, long, value_parser = NonEmptyStringValueParser::new())]
    topic: Vec<String>,
    /// A group, or * for all (repeatable)
    #[arg(short, long, value_parser = NonEmptyStringValueParser::new())]
    group: Vec<String>,
    /// A transactional id, or * for all (repeatable)
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    transactional_id: Vec<String>,
    /// The cluster itself
    #[arg(long)]
    cluster: bool,
}

/// `DescribeConfigs` becomes `describe-configs`.
fn word(value: impl Debug) -> String {
    lower_words(&format!("{value:?}"), '-')
}

/// Also accepts the spellings of Kafka's tool.
fn parse_operation(text: &str) -> Result<Operation, &'static str> {
    let letters = text.trim().replace(['-', '_'], "");
    (0..i8::MAX)
        .filter_map(Operation::from_code)
        .find(|operation| format!("{operation:?}").eq_ignore_ascii_case(&letters))
        .ok_or("there is no such operation")
}

fn parse_principal(text: &str) -> Result<String, &'static str> {
    match text.split_once(':') {
        _ if text.is_empty() || text.ends_with(':') => Err("the name is missing"),
        // The broker would store such an ACL, and no principal would ever match it.
        Some((kind, _)) if kind != "User" && kind.eq_ignore_ascii_case("User") => {
            Err("the type is spelled User")
        }
        Some(_) => Ok(text.to_owned()),
        None => Ok(format!("User:{text}")),
    }
}

/// Whether any request asks for this operation on such a resource.
fn applies(operation: Operation, to: ResourceType) -> bool {
    use Operation::*;
    use ResourceType::{Cluster, Group, Topic, TransactionalId};
    matches!(
        (operation, to),
        (All | Describe, _)
            | (Read | Delete, Topic | Group)
            | (Write, Topic | TransactionalId)
            | (Create | Alter, Topic | Cluster)
            | (DescribeConfigs | AlterConfigs, Topic | Group | Cluster)
            | (
                ClusterAction | IdempotentWrite | CreateTokens | DescribeTokens,
                Cluster
            )
            | (TwoPhaseCommit, TransactionalId)
    )
}

impl Resources {
    /// One filter for each named resource, or one that matches everything if none is named.
    fn filters(&self, pattern: PatternFilter) -> Vec<Filter> {
        let named = self.named().into_iter().map(|(kind, name)| Filter {
            resource_type: Some(kind),
            name: Some(name.to_owned()),
            pattern,
            ..Filter::default()
        });
        let mut filters: Vec<_> = named.collect();
        if filters.is_empty() {
            filters.push(Filter::default());
        }
        filters
    }

    fn named(&self) -> Vec<(ResourceType, &str)> {
        let lists = [
            (ResourceType::Topic, &self.topic),
            (ResourceType::Group, &self.group),
            (ResourceType::TransactionalId, &self.transactional_id),
        ];
        (lists.into_iter())
            .flat_map(|(kind, names)| names.iter().map(move |name| (kind, name.as_str())))
            .chain(self.cluster.then_some((ResourceType::Cluster, CLUSTER)))
            .collect()
    }
}

impl Rules {
    fn principals(&self) -> impl Iterator<Item = (Permission, &String)> {
        let allowed = self.allow.iter().map(|name| (Permission::Allow, name));
        allowed.chain(self.deny.iter().map(|name| (Permission::Deny, name)))
    }

    fn pattern_type(&self) -> PatternType {
        match self.prefixed {
            true => PatternType::Prefixed,
            false => PatternType::Literal,
        }
    }

    fn names_operations(&self) -> bool {
        self.producer || self.consumer || !self.operation.is_empty()
    }

    fn operations_on(&self, kind: ResourceType) -> Result<Vec<Operation>, String> {
        use Operation::{Create, Describe, Read, Write};
        let mut operations = self.operation.clone();
        match kind {
            ResourceType::Topic if self.producer => operations.extend([Write, Describe, Create]),
            ResourceType::TransactionalId if self.producer => operations.extend([Write, Describe]),
            _ => {}
        }
        match kind {
            ResourceType::Topic if self.consumer => operations.extend([Read, Describe]),
            ResourceType::Group if self.consumer => operations.push(Read),
            _ => {}
        }
        match operations.iter().find(|each| !applies(**each, kind)) {
            Some(odd) => Err(format!("{} does not apply to a {}", word(odd), word(kind))),
            None if operations.is_empty() => Err(format!(
                "name what may be done to the {}, with --operation, --producer or --consumer",
                word(kind)
            )),
            None => Ok(operations),
        }
    }

    fn acls(&self) -> Result<Vec<Acl>, String> {
        let every_host = [EVERY_HOST.to_owned()];
        let hosts = if self.host.is_empty() {
            &every_host[..]
        } else {
            &self.host
        };
        let mut acls = BTreeSet::new();
        for (resource_type, name) in self.resources.named() {
            if self.prefixed && name.ends_with('*') {
                return Err("a prefix takes no *, which would stand for itself".to_owned());
            }
            for operation in self.operations_on(resource_type)? {
                for (permission, principal) in self.principals() {
                    acls.extend(hosts.iter().map(|host| Acl {
                        resource_type,
                        name: name.to_owned(),
                        pattern_type: self.pattern_type(),
                        principal: principal.clone(),
                        host: host.clone(),
                        operation,
                        permission,
                    }));
                }
            }
        }
        if acls.is_empty() {
            return Err("name a --topic, --group, --transactional-id or the --cluster".to_owned());
        }
        Ok(acls.into_iter().collect())
    }

    /// Rejects ACLs that nothing can match. A broker stores those, so `remove` may still name one.
    fn additions(&self) -> Result<Vec<Acl>, String> {
        let acls = self.acls()?;
        let is_nowhere = |host: &&String| matches!(Hosts::parse(host), None | Some(Hosts::Nowhere));
        if let Some(host) = self.host.iter().find(is_nowhere) {
            return Err(format!(
                "no client can match the host {host:?}: give an IP address, a range such as \
                 10.0.0.0/8 or *, and repeat --host for several"
            ));
        }
        let can_match = |name: &str| match name {
            "*" => true,
            "." | ".." => self.prefixed,
            _ => check_topic_name(name).is_ok(),
        };
        if let Some(name) = self.resources.topic.iter().find(|name| !can_match(name)) {
            return Err(format!(
                "no topic can match {name:?}: a name has up to 249 letters, digits, '.', '_' and \
                 '-'; use --prefixed for the start of a name, and repeat --topic for several"
            ));
        }
        Ok(acls)
    }

    fn removals(&self) -> Result<Vec<Filter>, String> {
        if self.names_operations() {
            let exactly = |acl: Acl| Filter {
                resource_type: Some(acl.resource_type),
                name: Some(acl.name),
                pattern: PatternFilter::Only(acl.pattern_type),
                principal: Some(acl.principal),
                host: Some(acl.host),
                operation: Some(acl.operation),
                permission: Some(acl.permission),
            };
            return Ok(self.acls()?.into_iter().map(exactly).collect());
        }
        if self.prefixed && self.resources.named().is_empty() {
            return Err("--prefixed needs a name".to_owned());
        }
        let mut hosts: Vec<_> = self.host.iter().cloned().map(Some).collect();
        if hosts.is_empty() {
            hosts.push(None);
        }
        let mut filters = Vec::new();
        for resource in (self.resources).filters(PatternFilter::Only(self.pattern_type())) {
            for (permission, principal) in self.principals() {
                filters.extend(hosts.iter().map(|host| Filter {
                    principal: Some(principal.clone()),
                    host: host.clone(),
                    permission: Some(permission),
                    ..resource.clone()
                }));
            }
        }
        Ok(filters)
    }
}

pub(super) fn run(args: AdminArgs<Action>) -> Result<(), Failure> {
    args.run(|action, admin, out, as_json| {
        let mut acls = Vec::new();
        match action {
            Action::Add(rules) => {
                acls = rules.additions().map_err(Stop::Usage)?;
                admin.create_acls(&acls)?;
            }
            Action::Remove(rules) => {
                let filters = rules.removals().map_err(Stop::Usage)?;
                if let Err(error) = admin.delete_acls(&filters, &mut acls) {
                    if acls.is_empty() {
                        return Err(error.into());
                    }
                    // A closed pipe must not turn the failure into a success.
                    let _ = print(acls.into_iter().collect(), out, as_json);
                    let why =
                        format!("the ACLs shown were removed, but others may remain: {error}");
                    return Err(Stop::Failed(why));
                }
                if acls.is_empty() {
                    let why = "there is no such ACL; `hayase acl list` shows those that there are";
                    return Err(Stop::Failed(why.to_owned()));
                }
            }
            Action::List {
                principal,
                resources,
            } => {
                for filter in resources.filters(PatternFilter::Match) {
                    let principal = principal.clone();
                    acls.extend(admin.acls(&Filter {
                        principal,
                        ..filter
                    })?);
                }
            }
        }
        print(acls.into_iter().collect(), out, as_json)
    })
}

fn print(acls: BTreeSet<Acl>, out: &mut Output, as_json: bool) -> Result<(), Stop> {
    let rows = acls.into_iter().map(|acl| {
        [
            word(acl.resource_type),
            acl.name,
            word(acl.pattern_type),
            word(acl.permission),
            acl.principal,
            acl.host,
            word(acl.operation),
        ]
    });
    let headings = [
        "RESOURCE",
        "NAME",
        "PATTERN",
        "PERMISSION",
        "PRINCIPAL",
        "HOST",
        "OPERATION",
    ];
    if !as_json {
        return Ok(table(out, headings, rows)?);
    }
    let entry = |row: [String; 7]| -> serde_json::Map<_, _> {
        let fields = headings.iter().zip(row);
        fields
            .map(|(name, value)| (name.to_lowercase(), json!(value)))
            .collect()
    };
    Ok(json(out, &rows.map(entry).collect::<Vec<_>>())?)
}
