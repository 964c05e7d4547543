//! DescribeConfigs, for topics, groups, this broker, its loggers and the cluster's defaults.

use std::collections::HashSet;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};
use kafka_protocol::protocol::StrBytes;

use super::RequestContext;
use super::admin::{self, ConfigResource, config_text};
use crate::config::{ConfigDescription, MAX_CONNECTIONS, ValueType};
use crate::metadata::{ClusterImage, Refusal, Resource};
use crate::security::acl::Operation;
use crate::{log_levels, runtime};

/// For one request. Unlike a topic, a group has settings whether or not it exists.
const MAX_GROUPS: usize = 2000;

pub(super) async fn handle(
    cx: &RequestContext,
    request: DescribeConfigsRequest,
) -> DescribeConfigsResponse {
    let image = cx.shard.image();
    let mut answered = HashSet::new();
    let (mut results, mut groups) = (Vec::new(), 0);
    for asked in &request.resources {
        let (kind, name) = (asked.resource_type, &asked.resource_name);
        let resource = admin::resource(cx, Operation::DescribeConfigs, kind, name);
        // A few request bytes produce kilobytes of response, so duplicates are skipped.
        if resource
            .as_ref()
            .is_ok_and(|resource| !answered.insert(resource.clone()))
        {
            continue;
        }
        groups += usize::from(kind == admin::kinds::GROUP);
        let settings = resource.and_then(|resource| match resource {
            ConfigResource::Stored(Resource::Group(_)) if groups > MAX_GROUPS => {
                Err(admin::invalid_request("The request names too many groups."))
            }
            _ => describe(cx, &image, &resource),
        });
        let (error_code, message) = admin::error_fields(&settings);
        let wanted = settings
            .into_iter()
            .flatten()
            .filter(|setting| is_wanted(asked, setting));
        results.push(
            DescribeConfigsResult::default()
                .with_error_code(error_code)
                .with_error_message(message)
                .with_resource_type(asked.resource_type)
                .with_resource_name(asked.resource_name.clone())
                .with_configs(wanted.map(|setting| to_wire(setting, &request)).collect()),
        );
        runtime::yield_if_needed().await;
    }
    DescribeConfigsResponse::default().with_results(results)
}

fn describe(
    cx: &RequestContext,
    image: &ClusterImage,
    resource: &ConfigResource,
) -> Result<Vec<ConfigDescription>, Refusal> {
    let ConfigResource::Stored(resource) = resource else {
        let levels = log_levels::current().into_iter();
        return Ok(levels
            .map(|(name, it)| ConfigDescription::of_logger(name, it))
            .collect());
    };
    Ok(match resource {
        Resource::Topic(name) => {
            let topic = admin::find_topic(image, name)?;
            image.describe_topic(name, &topic.overrides, topic.replication_factor())
        }
        Resource::Group(id) => image.layers().describe_group(image.group_settings(id)),
        Resource::Broker(_) => describe_broker(cx, image),
        Resource::Cluster => image.layers().describe_cluster(),
    })
}

/// With the limits that the broker has chosen for itself.
fn describe_broker(cx: &RequestContext, image: &ClusterImage) -> Vec<ConfigDescription> {
    let (node, mut settings) = (&cx.shard.node, image.describe_broker());
    for setting in &mut settings {
        let chosen = match &*setting.name {
            MAX_CONNECTIONS => node.connection_limiter.max_connections(),
            "memory.budget.bytes" => node.budget.total_bytes,
            _ => continue,
        };
        setting.value = Some(chosen.to_string().into());
    }
    settings
}

/// An empty list asks for every key, as a null one does.
fn is_wanted(asked: &DescribeConfigsResource, setting: &ConfigDescription) -> bool {
    let keys = asked.configuration_keys.as_deref().unwrap_or_default();
    keys.is_empty() || keys.iter().any(|key| key.as_str() == setting.name)
}

fn to_wire(
    setting: ConfigDescription,
    request: &DescribeConfigsRequest,
) -> DescribeConfigsResourceResult {
    let is_secret = setting.kind == ValueType::Password;
    let synonyms = setting
        .synonyms
        .into_iter()
        .filter(|_| request.include_synonyms)
        .map(|given| {
            DescribeConfigsSynonym::default()
                .with_name(config_text(given.name))
                .with_value((!is_secret).then(|| config_text(given.value)))
                .with_source(given.source as i8)
        });
    let config_type = match setting.kind {
        ValueType::Bool => 1,
        ValueType::Text | ValueType::OneOf(_) => 2,
        ValueType::Int(_) | ValueType::IntWithin(..) => 3,
        ValueType::Short(_) => 4,
        ValueType::Long(_) => 5,
        ValueType::Ratio | ValueType::Rate => 6,
        ValueType::Directory
        | ValueType::List
        | ValueType::ListOf(_)
        | ValueType::Directories
        | ValueType::Endpoints
        | ValueType::Addresses
        | ValueType::Voters
        | ValueType::NodeIds
        | ValueType::Replicas => 7,
        ValueType::Class => 8,
        ValueType::Password => 9,
    };
    DescribeConfigsResourceResult::default()
        .with_name(config_text(setting.name))
        .with_value(setting.value.map(config_text))
        .with_read_only(setting.read_only)
        .with_is_sensitive(is_secret)
        .with_config_source(setting.source as i8)
        .with_synonyms(synonyms.collect())
        .with_config_type(config_type)
        .with_documentation(
            request
                .include_documentation
                .then(|| StrBytes::from_static_str(setting.doc)),
        )
}
