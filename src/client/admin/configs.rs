//! The settings of topics, groups and brokers, and log levels.

use std::fmt;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{DescribeConfigsRequest, IncrementalAlterConfigsRequest};

use super::{Admin, AdminTarget, Effect, only};
use crate::client::Error;
use crate::client::engine::wire::text;
use crate::config::Edit;

const OPERATION_SET: i8 = 0;
const OPERATION_DELETE: i8 = 1;
const OPERATION_APPEND: i8 = 2;
const OPERATION_SUBTRACT: i8 = 3;
/// Where a value comes from, by its number on the wire.
const SOURCES: [&str; 9] = [
    "unknown", "topic", "broker", "cluster", "startup", "default", "logger", "client", "group",
];

/// One setting of a topic or a group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// Kafka's name for it.
    pub name: String,
    /// Its value in effect, unless it has none or that is secret.
    pub value: Option<String>,
    /// Whether it is set on the topic or the group, and not inherited from the broker.
    pub overridden: bool,
    /// One of [`SOURCES`].
    pub(crate) source: &'static str,
    pub(crate) is_sensitive: bool,
}

/// What has settings.
#[derive(Clone, Copy)]
pub(crate) enum ConfigResource<'a> {
    Topic(&'a str),
    Group(&'a str),
    Broker(i32),
    /// The defaults for all brokers.
    Cluster,
    /// A broker's log levels.
    Loggers(i32),
}

impl ConfigResource<'_> {
    /// Its type and name on the wire, and the source of the values that are set on it.
    fn on_wire(self) -> (i8, String, &'static str) {
        match self {
            Self::Topic(name) => (2, name.to_owned(), "topic"),
            Self::Group(id) => (32, id.to_owned(), "group"),
            Self::Broker(id) => (4, id.to_string(), "broker"),
            Self::Cluster => (4, String::new(), "cluster"),
            Self::Loggers(id) => (8, id.to_string(), "logger"),
        }
    }

    fn target(self, is_change: bool) -> AdminTarget<'static> {
        match self {
            Self::Broker(id) | Self::Loggers(id) => AdminTarget::Broker(id),
            Self::Topic(_) | Self::Group(_) if is_change => AdminTarget::Controller,
            _ => AdminTarget::Any,
        }
    }
}

impl fmt::Display for ConfigResource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(name) => write!(f, "topic {name}"),
            Self::Group(id) => write!(f, "group {id}"),
            Self::Broker(id) => write!(f, "broker {id}"),
            Self::Cluster => f.write_str("the defaults for all brokers"),
            Self::Loggers(id) => write!(f, "the log levels of broker {id}"),
        }
    }
}

fn edits<'a>(
    changes: &[(&'a str, Option<&'a str>)],
) -> impl Iterator<Item = (&'a str, i8, Option<&'a str>)> {
    let operation = |value: Option<_>| value.map_or(OPERATION_DELETE, |_| OPERATION_SET);
    (changes.iter()).map(move |&(key, value)| (key, operation(value), value))
}

impl Admin {
    /// All its settings, ordered by name.
    pub(crate) fn config(&mut self, resource: ConfigResource<'_>) -> Result<Vec<Setting>, Error> {
        let (resource_type, name, own_source) = resource.on_wire();
        let asked = DescribeConfigsResource::default()
            .with_resource_type(resource_type)
            .with_resource_name(text(&name))
            .with_configuration_keys(None);
        let request = DescribeConfigsRequest::default().with_resources(vec![asked]);
        let configs = self.call(
            resource.target(false),
            Effect::Idempotent,
            &request,
            |reply| {
                let result = only(reply.results)?;
                Error::check(result.error_code, result.error_message.as_deref())
                    .map(|()| result.configs)
            },
        );
        let settings = configs
            .map_err(|error| error.about(resource))?
            .into_iter()
            .map(|config| {
                let source = *SOURCES
                    .get(config.config_source as usize)
                    .unwrap_or(&SOURCES[0]);
                Setting {
                    name: config.name.to_string(),
                    value: config.value.map(|value| value.to_string()),
                    overridden: source == own_source,
                    source,
                    is_sensitive: config.is_sensitive,
                }
            });
        let mut settings = Vec::from_iter(settings);
        settings.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(settings)
    }

    /// Changes the named settings, all or none. A value of `None` removes one.
    pub(crate) fn change_config(
        &mut self,
        resource: ConfigResource<'_>,
        changes: &[(&str, Option<&str>)],
    ) -> Result<(), Error> {
        (self.edit_config(resource, edits(changes), false)).map_err(|error| error.about(resource))
    }

    /// Asks whether [`Self::change_config`] would succeed.
    pub(crate) fn validate_config(
        &mut self,
        resource: ConfigResource<'_>,
        changes: &[(&str, Option<&str>)],
    ) -> Result<(), Error> {
        self.edit_config(resource, edits(changes), true)
    }

    /// Changes one of the settings for the whole cluster that only Hayase has.
    pub(crate) fn edit_cluster_config(&mut self, key: &str, edit: &Edit) -> Result<(), Error> {
        let change = match edit {
            Edit::Set(value) => (key, OPERATION_SET, Some(&**value)),
            Edit::Delete => (key, OPERATION_DELETE, None),
            Edit::Append(value) => (key, OPERATION_APPEND, Some(&**value)),
            Edit::Subtract(value) => (key, OPERATION_SUBTRACT, Some(&**value)),
        };
        let edited = self.edit_config(ConfigResource::Cluster, [change].into_iter(), false);
        // Kafka has no error code of its own for this.
        edited.map_err(
            |error| match error.to_string().contains("Unknown config name") {
                true => error
                    .with_hint("this needs a Hayase cluster, since Apache Kafka lacks the feature"),
                false => error,
            },
        )
    }

    /// Each edit is a key, an operation and its operand.
    fn edit_config<'a>(
        &mut self,
        resource: ConfigResource<'_>,
        edits: impl Iterator<Item = (&'a str, i8, Option<&'a str>)>,
        validate_only: bool,
    ) -> Result<(), Error> {
        let configs = edits.map(|(key, operation, value)| {
            AlterableConfig::default()
                .with_name(text(key))
                .with_config_operation(operation)
                .with_value(value.map(text))
        });
        let (resource_type, name, _) = resource.on_wire();
        let altered = AlterConfigsResource::default()
            .with_resource_type(resource_type)
            .with_resource_name(text(&name))
            .with_configs(configs.collect());
        let request = IncrementalAlterConfigsRequest::default()
            .with_resources(vec![altered])
            .with_validate_only(validate_only);
        self.call(
            resource.target(true),
            Effect::Idempotent,
            &request,
            |reply| {
                only(reply.responses).and_then(|result| {
                    Error::check(result.error_code, result.error_message.as_deref())
                })
            },
        )
    }
}
